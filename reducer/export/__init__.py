"""Compare an export with its PyTorch original, and find the modules and operators that the exporter gets wrong."""
