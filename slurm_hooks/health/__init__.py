"""Probes that collect readings, and pure functions that judge them."""
