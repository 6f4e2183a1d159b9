"""This package describes sides, runs them in worker processes, and installs the releases that they ask for."""
