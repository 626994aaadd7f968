"""The factorization: a kernel and its plan for each family."""
