"""Resubmits interrupted jobs, and reports what happened to them. Internal."""
