"""Each engine runs models. `session.py` has their interface, and `onnx_reference.py` is the example to copy."""
