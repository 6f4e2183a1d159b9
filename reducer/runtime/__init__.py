"""Sides, the processes that run them, and ONNX Runtime releases."""
