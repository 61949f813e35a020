"""The only package that calls Slurm."""
