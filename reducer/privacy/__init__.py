"""This package keeps the user's values and names out of the files that are shared."""
