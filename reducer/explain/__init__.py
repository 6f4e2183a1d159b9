"""Experiments that give findings. Each statement comes from a run."""
