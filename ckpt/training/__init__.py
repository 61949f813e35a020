"""Runs inside the training script. Start reading at `checkpointer.py`, then `runtime.py`."""
