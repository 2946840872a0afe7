"""Loop nests as Triton kernels, run on a GPU or in the interpreter."""
