"""From a task to its best trace."""
