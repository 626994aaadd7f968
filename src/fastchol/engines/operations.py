"""The operations other than the factorization. The bundler replaces this module with an empty table."""

from collections.abc import Mapping

from fastchol.engines.base import Engine
from fastchol.engines.cuda.info.engine import InfoEngine
from fastchol.engines.cuda.solve.engine import SOLVE_OPERATIONS, SolveEngine
from fastchol.engines.cuda.transpose.engine import TransposeEngine

# Each operation's engines, in the order in which they are asked when no rule applies.
OTHER_OPERATIONS: dict[str, Mapping[str, Engine]] = {
    "info": {"cuda": InfoEngine()},
    "transpose": {"cuda": TransposeEngine()},
    **{operation: {"cuda": SolveEngine()} for operation in SOLVE_OPERATIONS},
}
