"""`resurge preflight`: testing an allocation before a big run."""
