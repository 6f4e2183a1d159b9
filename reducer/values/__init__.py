"""The values in a case: where they are, and what can stand in for them."""
