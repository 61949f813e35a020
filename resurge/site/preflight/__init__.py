"""`resurge preflight`: it sends a scout to each node, and judges what they bring back."""
