"""`tas.autotune`: the search, the checks and the files, for Triton kernels that people write by hand."""
