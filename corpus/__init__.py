"""Real ONNX Runtime bugs as small models, and a generated network to hide them in."""
