"""One file for each command. `reduce.py` is the place to start reading."""
