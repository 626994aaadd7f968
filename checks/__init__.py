"""Checks beyond the leaderboard's own, run as modes of eval.py.

A mode's module has `GPU_SHAPES`, `CPU_SHAPES` and `run(kernel, shapes)`, which prints its progress and returns a report
whose `passed` field decides the exit code. eval.py imports these modules, and they never import it.
"""
