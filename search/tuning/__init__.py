"""Spending a budget on tasks, and choosing what runs for each."""
