"""Decide whether a case shows the failure of the user, and whether that is more than rounding."""
