"""The daemon that watches Slurm and brings interrupted jobs back."""
