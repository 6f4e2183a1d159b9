"""Find what a converter broke, by taking parts of the original model back. Start at `blame.py`."""
