"""Fast batched Cholesky factorization on NVIDIA GPUs: a stand-in for `torch.linalg.cholesky`."""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "cholesky",
    "cholesky_ex",
    "cholesky_inverse",
    "cholesky_jittered",
    "cholesky_of_inverse",
    "cholesky_solve",
    "explain",
    "patch",
    "release",
    "solve_triangular",
    "spd_solve",
]
__version__ = "0.2.0"

if TYPE_CHECKING:
    from fastchol.api.cholesky import cholesky, cholesky_ex
    from fastchol.api.cholesky_inverse import cholesky_inverse
    from fastchol.api.cholesky_jittered import cholesky_jittered
    from fastchol.api.cholesky_of_inverse import cholesky_of_inverse
    from fastchol.api.cholesky_solve import cholesky_solve
    from fastchol.api.engines import release
    from fastchol.api.explain import explain
    from fastchol.api.patch import patch
    from fastchol.api.solve_triangular import solve_triangular
    from fastchol.api.spd_solve import spd_solve
else:
    # The module under `api` of each function that is not in the one of its own name.
    _MODULES = {"cholesky_ex": "cholesky", "release": "engines"}

    def __getattr__(name: str) -> object:
        """Imports torch and registers the custom op on first use, so that the package's other modules need neither."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"fastchol.api.{_MODULES.get(name, name)}")
        globals()[name] = function = getattr(module, name)
        return function

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
