"""Engines turn a problem into a plan."""
