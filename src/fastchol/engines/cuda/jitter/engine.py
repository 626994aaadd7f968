"""The plan of `cholesky_jittered`: the factorization's own, then the retries. Its outputs are L, info and jitter."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from fastchol.engines.base import Options, Problem
from fastchol.engines.configuration import Configuration, configure
from fastchol.engines.cuda.cholesky.dataflow import dataflow_from
from fastchol.engines.cuda.engine import CudaEngine
from fastchol.engines.cuda.jitter.flags import JitterFlags
from fastchol.engines.cuda.kernels import cuda_kernel
from fastchol.routes.table import FACTORIZATION
from fastchol.runtime.plan import INPUT, OUTPUT, Address, Buffer, Card, Launch, Layout, Plan

_THREADS = 128
_JITTER = Address(Buffer.OUTPUT, index=2)
_TENSORS = {"input": INPUT, "factors": OUTPUT, "info": Address(Buffer.OUTPUT, index=1), "jitter": _JITTER}


@dataclass(frozen=True)
class RetriesConfiguration(Configuration):
    """The first attempt follows the factorization's rules, and the retries have nothing to choose."""

    family = "retries"


def _first_attempt(problem: Problem) -> Problem:
    return replace(problem, operation=FACTORIZATION, precision="full", flags=())


def _in_block(problem: Problem, flags: JitterFlags) -> Launch:
    double = problem.dtype == "float64"
    kernel = cuda_kernel("retry_in_block", "jitter/in_block.cu", DOUBLE=double)
    sizes = {"batch": problem.batch, "n": problem.n, "tries": flags.tries}
    arguments = {**_TENSORS, **sizes, "size": float(flags.jitter), "relative": int(flags.relative)}
    shared = (8 if double else 4) * _THREADS * (_THREADS + 1) // 2 + 4 * _THREADS
    return Launch(kernel, -(-problem.batch // (_THREADS // problem.n)), _THREADS, shared, arguments)


def _listing(problem: Problem, redo: Launch, retries: int, size: float, relative: bool) -> Launch:
    kernel = cuda_kernel("list_failures", "jitter/listing.cu", DOUBLE=problem.dtype == "float64")
    arguments = {
        **_TENSORS,
        **{name: redo.arguments[name] for name in ("control", "redo_list", "batch", "n")},
        "retries": retries,
        "size": size,
        "relative": int(relative),
    }
    return Launch(kernel, -(-32 * problem.batch // _THREADS), _THREADS, 0, arguments)


@dataclass(frozen=True)
class JitterEngine:
    """Serves what the CUDA engine can factor. `choose_plan` is dispatch's, which engines cannot import."""

    choose_plan: Callable[[Problem, Card], Plan]

    def candidates(self, problem: Problem, card: Card) -> list[Options]:
        """The choices worth timing, the default first."""
        return [RetriesConfiguration().options()] if CudaEngine().candidates(_first_attempt(problem), card) else []

    def plan(self, problem: Problem, card: Card, options: Options) -> Plan:
        """Small matrices add one launch. The others add a listing and a redo for each retry, then a last listing."""
        configure(options, RetriesConfiguration())
        flags, first = JitterFlags(*problem.flags), self.choose_plan(_first_attempt(problem), card)
        outputs = (problem.matrices, Layout(problem.batch, (), "int32"), Layout(problem.batch, (), problem.dtype))
        plan = replace(first, name=f"{first.name}+retries", outputs=outputs)
        if problem.n <= _THREADS:
            return replace(plan, launches=(*first.launches, _in_block(problem, flags)))
        dataflow = dataflow_from(_first_attempt(problem), card, {})
        redo, launches = dataflow.launch(redo=True, shifts=_JITTER), list(first.launches)
        for retries, size in enumerate(flags.sizes()):
            launches += [_listing(problem, redo, retries, size, flags.relative), redo]
        return replace(
            plan,
            launches=(*launches, _listing(problem, redo, flags.tries, 0.0, False)),
            workspace_bytes=max(first.workspace_bytes, dataflow.workspace_bytes),
            control_words=max(first.control_words, dataflow.control_words),
        )
