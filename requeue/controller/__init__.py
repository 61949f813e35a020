"""The controller daemon watches Slurm and resubmits interrupted jobs."""
