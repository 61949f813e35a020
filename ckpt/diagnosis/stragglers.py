"""The thresholds of ckpt/launcher/detectors.py, until their importers have followed them."""

WARNING_RATIO, MOVING_RATIO = 1.2, 2.0
