"""Whether a kernel's results are right."""
