"""A private Slurm cluster with simulated GPUs, and the demo that runs on it."""
