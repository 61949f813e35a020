"""The side of `resurge preflight` that runs on each node of the job, and collects."""
