"""Keep everything of the original out of the files that are shared."""
