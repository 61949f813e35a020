"""Holds the thin click commands. main.py imports a module only when its command is called."""
