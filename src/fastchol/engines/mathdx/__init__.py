"""The Numba/MathDx engine."""
