"""Cut and rewrite cases."""
