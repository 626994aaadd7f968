"""The Triton engine: the product of the large-matrix route, and a blocked factorization of its own."""
