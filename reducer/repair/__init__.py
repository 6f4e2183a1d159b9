"""Repair a model that is itself at fault. Each function proposes a repair, and `diagnose/model.py` tries it."""
