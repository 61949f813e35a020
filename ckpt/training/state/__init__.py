"""Turning the objects in the script's `state` into a flat state dict, and back."""
