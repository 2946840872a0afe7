"""Large inputs, interruptions and clusters."""
