"""All that the worker of `engines/pytorch.py` does with the user's module. Only these files import PyTorch."""
