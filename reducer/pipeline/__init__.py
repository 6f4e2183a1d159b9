"""The flow of each command. `reduce.py` is the place to start reading."""
