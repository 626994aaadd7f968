"""The operation `info`: where each factorization failed."""
