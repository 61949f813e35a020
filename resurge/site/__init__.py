"""Putting Resurge's files in place on a cluster."""
