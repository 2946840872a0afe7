"""Benchmarks. Run each from the repository root, as `python -m benchmarks.<name>`, on an idle machine."""
