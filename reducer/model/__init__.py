"""This package holds the case, and plain facts about graphs and tensors. Nothing here runs a model."""
