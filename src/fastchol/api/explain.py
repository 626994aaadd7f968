"""`explain`: who would do a call's work."""

import torch
from torch import Tensor

from fastchol.api import cholesky, engines, substitution
from fastchol.api.arguments import check_square_matrices, check_type, public
from fastchol.api.cholesky_jittered import is_one_plan
from fastchol.api.operation import is_distributed
from fastchol.api.spd_solve import is_one_launch

_WITH_SIDES = ("solve_triangular", "cholesky_solve", "spd_solve")
_FUNCTIONS = (
    "cholesky",
    *_WITH_SIDES,
    "cholesky_inverse",
    "cholesky_of_inverse",
    "cholesky_jittered",
    "cholesky_backward",
)


@public()
def explain(A: Tensor, B: Tensor | None = None, *, function: str = "cholesky", precision: str = "full") -> str:
    """The route of a call, as "fastchol: <plan>" or "torch: <reason>" for each step. Compiles and launches nothing.

    Args:
        A: the square matrices that the function would be given.
        B: a solve's right-hand sides, as columns. By default there is one.
        function: the name of one of fastchol's functions, or "cholesky_backward".
        precision: that of `cholesky`.
    """
    if function not in _FUNCTIONS:
        raise ValueError(f"expected function to be one of {', '.join(_FUNCTIONS)}, got {function!r}")
    if function == "cholesky":
        return cholesky.explain(A, precision=precision)
    A = _as_computed("A", A)
    check_square_matrices(A, function)
    if function == "cholesky_of_inverse":
        return f"{cholesky.explain(A)}, then {_route('triangular_inverse', A)}"
    if function == "cholesky_jittered" and not is_one_plan(A):
        return f"{cholesky.explain(A)}, for each attempt"
    if function not in _WITH_SIDES:
        return _route(function, A)
    B = A[..., :1] if B is None else _as_computed("B", B)
    substitution.check_sides(A, B, function)
    if function == "spd_solve" and not is_one_launch(A, B):
        return f"{cholesky.explain(A)}, then {_route('cholesky_solve', A, B)}"
    return _route(function, A, B)


def _as_computed(name: str, matrices: Tensor) -> Tensor:
    """This rank's share, in the type that autocast would give it."""
    check_type(name, matrices, Tensor)
    if is_distributed(matrices):
        matrices = matrices.to_local()  # type: ignore[attr-defined]
    narrow = matrices.is_floating_point() and matrices.element_size() < 4
    return matrices.float() if narrow and matrices.is_cuda and torch.is_autocast_enabled("cuda") else matrices


def _route(operation: str, A: Tensor, B: Tensor | None = None) -> str:
    if reason := substitution.reason_for_torch(operation, A, B):
        return f"torch: {reason}"
    return f"fastchol: {engines.plan_name(operation, A, 'full', right_hand_sides=0 if B is None else B.shape[-1])}"
