"""Tuned choices outside the process that made them: exported files, serving from them, and standalone source."""
