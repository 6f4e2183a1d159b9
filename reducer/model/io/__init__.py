"""Read a user's model and inputs, make inputs up, and write cases as files."""
