"""This package does the delta debugging. It holds the best case so far, and the passes that propose simpler ones."""
