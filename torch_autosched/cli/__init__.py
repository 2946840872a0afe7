"""The `torch-autosched` command."""
