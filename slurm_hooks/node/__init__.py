"""What acts on a node's health: the hooks, the agent and the drain."""
