"""A run's record, its id and its retry budget, and how a job finds them."""
