"""Loading a checkpoint into the script's objects."""
