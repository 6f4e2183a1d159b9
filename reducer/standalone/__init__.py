"""Code that runs in a side's own interpreter, which may hold nothing but numpy and onnxruntime.

The workers import it, and repro.py is these files joined, so both set up a side and compare results alike.
"""
