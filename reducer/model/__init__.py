"""Cases, and all that reads, cuts or rewrites them. Nothing here runs a model."""
