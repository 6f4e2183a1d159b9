"""Delta debugging: the best case so far, and the passes that propose simpler ones."""
