"""Checkpoints on disk: format, commit, retention and interval. Needs no torch."""
