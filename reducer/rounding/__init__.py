"""Every measurement that tells rounding from a bug. Start at `judge.py`."""
