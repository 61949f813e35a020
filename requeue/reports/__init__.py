"""Turns events into `resurge status`, `why`, `report` and `plan`, and into metrics."""
