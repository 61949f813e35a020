"""Saving: the save plan, staging in host memory, and the background write."""
