"""This package has one file for each command. `reduce.py` is the place to start reading."""
