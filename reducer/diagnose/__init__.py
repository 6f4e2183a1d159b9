"""Find the causes of a failure, one after the other. Start at `loop.py`."""
