"""What it takes to compare a tuned model with its original, in results and in speed."""
