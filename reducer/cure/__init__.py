"""Make the user's model right on the target. A cure counts only once it has run. Start at `find.py`."""
