"""A GPU for the tests, on machines that have none. See README.md."""
