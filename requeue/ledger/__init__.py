"""The cluster's event log."""
