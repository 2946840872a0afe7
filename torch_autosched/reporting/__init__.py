"""What was tuned and what was not: as data, as a table and as a page."""
