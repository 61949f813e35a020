"""What runs inside the training script."""
