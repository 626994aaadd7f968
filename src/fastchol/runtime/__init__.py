"""Compiles kernels and runs plans. Knows nothing about Cholesky."""
