"""`resurge doctor` checks the installation, the daemons and Slurm. It starts in checks.py."""
