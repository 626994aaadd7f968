"""The inline CUDA engine."""
