"""The steps of the commands. docs/architecture.md lists them in order."""
