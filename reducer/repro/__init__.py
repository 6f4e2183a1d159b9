"""Turn failing nodes into verified files that are safe to share. Start at `make.py`."""
