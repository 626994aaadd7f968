"""Fast batched Cholesky factorization on NVIDIA GPUs."""
