"""What the search knows of each kind of hardware."""
