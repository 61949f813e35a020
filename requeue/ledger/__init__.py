"""Stores the cluster's events, and shares them among controllers."""
