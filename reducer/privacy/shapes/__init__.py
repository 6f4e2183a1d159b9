"""Learn, by running its nodes, which of a model's numbers its shapes depend on. Start at `trace.py`."""
