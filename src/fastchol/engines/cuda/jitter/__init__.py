"""The operation `cholesky_jittered`: a factorization, and retries of the matrices that failed."""
