"""What runs a model. `session.py` has the interface, and `onnx_reference.py` is the example to copy."""
