"""What acts on a node's health: the hooks, the agent, the drain and remediation."""
