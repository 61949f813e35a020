"""Repairing a drained node, testing it and returning it to service."""
