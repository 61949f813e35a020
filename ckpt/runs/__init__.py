"""A run's record, its id and its retry policy, and how a job finds them."""
