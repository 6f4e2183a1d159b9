"""This package finds the values in a case, and what can stand in for them."""
