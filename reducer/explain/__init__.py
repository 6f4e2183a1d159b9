"""This package has findings as data, and the experiments on a repro. Each statement comes from a run."""
