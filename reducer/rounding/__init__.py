"""This package has every measurement that tells rounding from a bug. Start at `subgraphs.py`."""
