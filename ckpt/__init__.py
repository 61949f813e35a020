"""The job: checkpoints, the run's record and the launcher. Internal."""
