"""Folds over events, for people."""
