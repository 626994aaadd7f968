"""What every operation shares: a custom op, with rules for autograd, `torch.func`, `torch.compile` and autocast."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastchol.api.internals import (
    OneLevelFunction,
    allow_one_level,
    are_plain,
    below_autograd,
    below_view_tracking,
    primal_of,
    set_forward_mode,
    without_autocast,
)

_LIBRARY: Any = torch.library.Library("fastchol", "DEF")  # type: ignore[no-untyped-call]

Tensors = tuple[Tensor, ...]


class Operation(ABC):
    """A subclass says what to compute. Making an instance registers the op `fastchol::<schema>`; calling it runs it.

    The arguments are batches of matrices, whose batch dimensions broadcast, and then options that are no tensors. The
    results always come as a tuple. Each has the broadcast batch shape, and the first is a batch of matrices.
    """

    differentiable_results = 1

    def __init__(self, schema: str, *tags: torch.Tag) -> None:
        full_name, _, signature = schema.partition("(")
        name, _, overload = full_name.partition(".")
        parameters, _, returns = signature.partition("->")
        self.tensor_count, self._lone_result = parameters.count("Tensor"), returns.count("Tensor") == 1
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        self.op = getattr(getattr(torch.ops.fastchol, name), overload or "default")
        _LIBRARY.impl(full_name, self._kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(full_name, self._differentiable, "Autograd", with_keyset=True)
        torch.library.register_fake(self.op, self._fake, lib=_LIBRARY)
        torch.library.register_vmap(self.op, self._batched, lib=_LIBRARY)
        for device_type in ("cpu", "cuda"):
            torch.library.register_autocast(self.op, device_type, torch.float32, lib=_LIBRARY)

    @abstractmethod
    def check(self, *arguments: Any, **_: Any) -> None:
        """Raises as torch does for bad arguments. A public function calls it first, and so does the op."""

    @abstractmethod
    def compute(self, *arguments: Any, **_: Any) -> Tensors:
        """The results for plain tensors, below autograd and every transform: on our engines, or else with torch."""

    @abstractmethod
    def empty(self, *arguments: Any, **_: Any) -> Tensors:
        """Contiguous tensors of the results' shapes and types, for the compiler."""

    @abstractmethod
    def is_row_major(self, *arguments: Any, **_: Any) -> bool:
        """The layout of the op's first result. The compiler needs it without knowing the route, which may not fit."""

    @abstractmethod
    def saved(self, inputs: Tensors, results: Tensors) -> Tensors:
        """What the derivatives need."""

    @abstractmethod
    def gradients(
        self, saved: Tensors, incoming: Tensors, needed: Sequence[bool], *options: Any, **_: Any
    ) -> Sequence[Tensor | None]:
        """For each input that is `needed`, from those of the results. Autograd sums over what was broadcast."""

    def direct_gradients(self, saved: Tensors, incoming: Tensors, *options: Any, **_: Any) -> Tensors | None:
        """The same in fewer steps, where nothing will differentiate them. None leaves them to `gradients`."""
        return None

    @abstractmethod
    def tangents(self, saved: Tensors, incoming: Tensors, *options: Any, **_: Any) -> Sequence[Tensor | None]:
        """For each floating-point result, from those of the inputs."""

    def __call__(self, *arguments: Any) -> Tensors:
        """Skips the op where nothing would notice: its dispatch costs more host time than a small factorization."""
        inputs = arguments[: self.tensor_count]
        if are_plain(inputs):
            if not need_gradients(inputs):
                return self.compute(*arguments)
            return self.recorded(self._laid_out, *arguments)
        if any(is_distributed(each) for each in inputs):
            from fastchol.api.sharding import on_local_matrices

            return on_local_matrices(inputs, lambda *local: self(*local, *arguments[self.tensor_count :]))
        return self._as_tuple(self.op(*arguments))

    def recorded(self, compute: Callable[..., Tensors], *arguments: Any) -> Tensors:
        """`compute(*arguments)` for plain tensors, with this operation's backward pass."""
        results: Tensors = Eager.apply(self, compute, arguments, *arguments[: self.tensor_count])  # type: ignore[attr-defined]
        return results

    def _as_tuple(self, returned: Any) -> Tensors:
        return (returned,) if self._lone_result else tuple(returned)

    def _as_returned(self, results: Sequence[Any]) -> Any:
        return results[0] if self._lone_result else tuple(results)

    def _laid_out(self, *arguments: Any) -> Tensors:
        with below_view_tracking():  # autograd forbids writing to a view that was made inside an op
            first, *others = self.compute(*arguments)
            first = first.contiguous() if self.is_row_major(*arguments) else first.mT.contiguous().mT
        return first, *others

    def _kernel(self, *arguments: Any) -> Any:
        self.check(*arguments)
        return self._as_returned(self._laid_out(*arguments))

    def _fake(self, *arguments: Any) -> Any:
        self.check(*arguments)
        first, *others = self.empty(*arguments)
        first = first if self.is_row_major(*arguments) else first.new_empty(first.mT.shape).mT
        return self._as_returned((first, *others))

    def _batched(self, _: object, dims: Sequence[int | None], *arguments: Any) -> Any:
        """The mapped dimension becomes the first batch dimension, ahead of every input's own."""
        pairs = list(zip(arguments[: self.tensor_count], dims, strict=False))
        rank = max(tensor.dim() + (dim is None) for tensor, dim in pairs)
        inputs = [
            tensor if dim is None else tensor.movedim(dim, 0)[(slice(None), *[None] * (rank - tensor.dim()))]
            for tensor, dim in pairs
        ]
        results = self._as_tuple(self.op(*inputs, *arguments[self.tensor_count :]))
        return self._as_returned(results), self._as_returned([0] * len(results))

    def _differentiable(self, keys: Any, *arguments: Any) -> Any:
        below, options = below_autograd(self.op, keys), arguments[self.tensor_count :]

        def compute(*inputs: Tensor) -> Tensors:
            return self._as_tuple(below(*inputs, *options))

        with allow_one_level():
            results = Fastchol.apply(self, compute, options, *arguments[: self.tensor_count])  # type: ignore[attr-defined]
        return self._as_returned(results)


class Fastchol(OneLevelFunction):
    """An operation's derivatives, as autograd takes them.

    `torch.library.register_autograd` offers neither forward mode nor `torch.func`, and a `torch.autograd.Function` with
    a `jvp` breaks the compiler's graph.
    """

    @staticmethod
    def forward(operation: Operation, compute: Any, options: tuple[Any, ...], *inputs: Tensor) -> Any:
        return compute(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.operation, _, ctx.options = inputs[:3]
        ctx.mark_non_differentiable(*(each for each in output if not (each.is_floating_point() or each.is_complex())))
        saved = ctx.operation.saved(inputs[3:], output)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, ctx.saved_tensors, gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        # Without forward mode, an outer `jvp` would take these tangents for constants.
        with set_forward_mode(True), without_autocast():
            # A saved input still carries this level's tangent, which the formula must not differentiate again.
            saved = tuple(primal_of(each) for each in ctx.saved_tensors)
            return tuple(ctx.operation.tangents(saved, tangents[3:], *ctx.options))


class Eager(OneLevelFunction):
    """The same where only the backward pass can follow, with less work on the host."""

    @staticmethod
    def forward(ctx: Any, operation: Operation, compute: Any, arguments: tuple[Any, ...], *inputs: Tensor) -> Any:
        results = compute(*arguments)
        ctx.operation, ctx.options = operation, arguments[len(inputs) :]
        ctx.save_for_backward(*operation.saved(inputs, results))
        ctx.set_materialize_grads(operation.differentiable_results > 1)  # zeros for `info` would cost a launch
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        if gradients[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        saved = ctx.saved_tensors
        if not torch.is_grad_enabled() and (direct := ctx.operation.direct_gradients(saved, gradients, *ctx.options)):
            return None, None, None, *direct
        return _gradients(ctx, saved, gradients)


def _gradients(ctx: Any, saved: Tensors, incoming: Tensors) -> tuple[Tensor | None, ...]:
    with without_autocast():
        return None, None, None, *ctx.operation.gradients(saved, incoming, ctx.needs_input_grad[3:], *ctx.options)


def need_gradients(inputs: Sequence[Tensor]) -> bool:
    """Whether autograd would record an operation on them."""
    for tensor in inputs:
        if tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def is_distributed(tensor: Tensor) -> bool:
    """Whether it is a `DTensor`, without the slow import of that class."""
    return type(tensor).__name__ == "DTensor"
