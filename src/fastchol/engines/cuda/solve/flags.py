"""What a caller may ask of the operations that substitute with a triangular matrix T."""

from typing import NamedTuple


class SolveFlags(NamedTuple):
    """T is always seen row-major, so a column-major lower matrix is an upper one, transposed."""

    upper: bool = False  # the triangle of T that is read
    transposed: bool = False  # solve with, or invert, the transpose of T
    unit: bool = False  # take T's diagonal as ones, without reading it
    sides_column_major: bool = False  # the layout of the second input
    result_column_major: bool = False
    flipped: bool = False  # reverse the rows and the columns of a triangular inverse
    held: bool = False  # T is the caller's own temporary, and so counts against the bound on the workspace
