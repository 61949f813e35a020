"""Checkpoints on disk, in memory and in a mirror. Needs no torch."""
