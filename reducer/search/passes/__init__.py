"""Each pass is a function that offers candidates to a Search. `table.py` puts them in order."""
