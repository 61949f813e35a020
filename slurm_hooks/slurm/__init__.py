"""The only caller of Slurm."""
