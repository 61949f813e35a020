"""Starting, watching and killing the worker processes of one launcher."""
