"""The launchers' side of in-memory snapshots: holding, copying, choosing and flushing them."""
