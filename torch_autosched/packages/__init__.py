"""A package, and running one. Nothing here needs Dynamo, SymPy or a compiler; `packaging` writes them."""
