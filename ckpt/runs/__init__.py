"""A run's record, and its retry budget."""
