"""`resurge run`: one launcher on each node, one worker for each rank."""
