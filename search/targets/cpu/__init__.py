"""Schedules, estimates and timing for a processor."""
