"""The operation `cholesky_estimated`: fast precision, redone in full wherever a matrix proves ill-conditioned."""
