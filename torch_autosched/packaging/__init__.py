"""From a tuned model to a package. `packages` has the format, and runs them."""
