"""Schedules, estimates and timing for a GPU, through Triton."""
