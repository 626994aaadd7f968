"""Fast batched Cholesky factorization on NVIDIA GPUs: a stand-in for `torch.linalg.cholesky`."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["cholesky", "cholesky_ex", "explain", "release"]

if TYPE_CHECKING:
    from fastchol.api.compute import release
    from fastchol.api.linalg import cholesky, cholesky_ex, explain
else:

    def __getattr__(name: str) -> object:
        """Imports torch and registers the custom op on first use, so that the package's other modules need neither."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module("fastchol.api.compute" if name == "release" else "fastchol.api.linalg")
        globals()[name] = function = getattr(module, name)
        return function

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
