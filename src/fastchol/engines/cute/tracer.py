"""The CuTe DSL, imported on first use, as a tracer: running a Python function once emits a kernel.

The DSL's source rewriter is off, since it would tie kernels to modules that import the DSL at the top. So a plain `for`
or `if` is resolved while tracing, and `loop` and `when` are those that run on the GPU.
"""

import contextlib
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

from fastchol.runtime.compiler import BuildError

_CUTE_LOCK = threading.Lock()  # the DSL keeps one compilation's state in a global


class CuteTracer:
    """The DSL's modules, and control flow and inline PTX on top of them."""

    def __init__(self) -> None:
        try:
            import cutlass
            from cutlass import cute
            from cutlass._mlir import ir
            from cutlass._mlir.dialects import llvm, scf
        except ImportError as error:
            raise BuildError(f"the CuTe engine needs nvidia-cutlass-dsl; install fastchol[cute]: {error}") from error
        self.cutlass: Any = cutlass
        self.cute: Any = cute
        self._ir, self._llvm, self._scf = ir, llvm, scf
        self._types = {"h": cutlass.Int16, "r": cutlass.Int32, "l": cutlass.Int64, "f": cutlass.Float32}

    def loop(self, *bounds: Any) -> Iterator[Any]:
        """Like `range`, at run time. Values pass between iterations only through tensors."""
        cutlass = self.cutlass
        for index in cutlass.for_generate(*map(cutlass.Int32, bounds), unroll=cutlass.LoopUnroll(count=1)):
            yield cutlass.Int32(index)
            cutlass.yield_out()

    @contextlib.contextmanager
    def when(self, condition: Any) -> Iterator[None]:
        """Like `if`, at run time."""
        with self._ir.InsertionPoint(self._scf.IfOp(condition.ir_value()).then_block):
            yield
            self._scf.yield_([])

    def ptx(self, text: str, kinds: str = "", *operands: Any, results: str = "") -> list[Any]:
        """Inline PTX, with one constraint letter for each operand and each result. `$0` is the first result."""
        types = [self._types[kind] for kind in results]
        packed = self._llvm.StructType.get_literal([t.mlir_type for t in types]) if len(types) > 1 else None
        value = self._llvm.inline_asm(
            packed or (types[0].mlir_type if types else None),
            [self._types[kind](operand).ir_value() for kind, operand in zip(kinds, operands, strict=True)],
            text,
            ",".join([*(f"={kind}" for kind in results), *kinds, "~{memory}"]),
            has_side_effects=True,
        )
        if packed is None:
            return [t(value) for t in types]
        return [t(self._llvm.extractvalue(t.mlir_type, value, [i])) for i, t in enumerate(types)]

    @staticmethod
    def entry(words: int) -> str:
        """What the DSL names the kernel that `compile` makes."""
        return f"kernel_cutlass_triangular_update_{'Int64' * words}_0"

    def compile(
        self,
        body: Callable[..., None],
        words: int,
        threads: int,
        cluster: int,
        architecture: str,
        line_info: bool = False,
    ) -> bytes:
        """The cubin of a kernel that runs `body` on so many 64-bit arguments. Needs no GPU."""
        cute, ir = self.cute, self._ir

        def triangular_update(arguments: Any) -> None:
            # With the cluster's size in the cubin, a plain launch or graph node starts it.
            attributes = ir.InsertionPoint.current.block.owner.attributes
            attributes["nvvm.cluster_dim"] = ir.DenseI32ArrayAttr.get([cluster, 1, 1])
            body(*arguments)

        def launcher() -> None:  # never called: the DSL compiles only kernels that something launches
            kernel = cute.kernel(preprocess=False)(triangular_update)
            launch = kernel(tuple(self.cutlass.Int64(self.cutlass.Int64(0).ir_value()) for _ in range(words)))
            launch.launch(grid=(cluster, 1, 1), block=(threads, 1, 1), smem=0, min_blocks_per_mp=1)

        with _CUTE_LOCK, tempfile.TemporaryDirectory() as folder:
            try:
                options = (
                    f"--gpu-arch {architecture} --keep-cubin --dump-dir '{folder}'"
                    + " --generate-line-info" * line_info
                )
                compiled = cute.compile(cute.jit(preprocess=False)(launcher), options=options, no_jit_engine=True)
            except Exception as error:
                raise BuildError(f"the CuTe DSL could not compile the update for {architecture}: {error}") from error
        cubin = bytes(compiled.__cubin__)
        if f"{self.entry(words)}\0".encode() not in cubin:
            raise BuildError(
                f"nvidia-cutlass-dsl {self.cutlass.__version__} names kernels unlike 4.5; install fastchol[cute]"
            )
        return cubin
