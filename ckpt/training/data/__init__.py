"""Keeps the order of the training data the same across a resume."""
