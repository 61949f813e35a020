"""The cluster: bringing jobs back, and saying what happened. Internal."""
