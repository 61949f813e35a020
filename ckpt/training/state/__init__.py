"""Turning the script's objects into tensors and plain values, and back."""
