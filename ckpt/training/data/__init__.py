"""Resuming the data order."""
