"""Find what a converter broke, by restoring regions of the original model. Start at `blame.py`."""
