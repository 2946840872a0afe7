"""Where trials and winners are kept."""
