"""Solves, inverses and the backward pass: everything that substitutes with a triangular matrix."""
