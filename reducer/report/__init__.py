"""Render findings as text, scripts and pages, and put the files in place. Nothing here decides anything."""
