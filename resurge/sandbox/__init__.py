"""Runs a private Slurm cluster on one machine, with simulated GPUs."""
