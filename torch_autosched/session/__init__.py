"""One model's tuning."""
