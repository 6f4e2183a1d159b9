"""This package runs in a side's own interpreter, which may hold nothing but numpy and that side's engine.

The workers import it, and repro.py is made of these files, so both set up a side and compare results alike. The files
share one namespace there, so no two of them may define the same name. A definition is copied into repro.py with its
docstring and the comments above it.
"""
