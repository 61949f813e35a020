"""Defines a run's record, id and retry policy, and how a job finds them."""
