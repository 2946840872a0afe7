"""From a computation and a trace to a callable kernel. Nothing here knows ATen or fx."""
