"""Record a program's sessions from inside it. The program's interpreter needs nothing but numpy and ONNX Runtime."""
