"""Rewrites of a whole graph, before it is cut into tasks."""
