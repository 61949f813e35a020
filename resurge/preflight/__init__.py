"""`resurge preflight` tests an allocation before a big run. It starts in run.py."""
