"""sbatch, resume and cancel. All of them run as the job's owner."""
