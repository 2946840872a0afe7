"""Tuning for many calls: those that a workload makes, or that declared ranges of sizes allow."""
