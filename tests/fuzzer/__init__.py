"""Random whole programs, compiled and compared with eager. `README.md` explains it."""
