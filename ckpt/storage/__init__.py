"""Stores checkpoints on disk, in shared memory and in a mirror. Nothing here imports torch."""
