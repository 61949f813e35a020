"""`resurge run`. Each node runs an agent that manages its workers, and one agent also leads."""
