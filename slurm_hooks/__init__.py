"""The node: hooks, agent and what they share with the rest. Internal."""
