"""The node's side of Resurge: its hooks, its agent, and what all packages share. Internal."""
