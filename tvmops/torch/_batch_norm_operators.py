"""Sparse batch norm's torch operators, in one process and across several.

None of them writes to an argument. The forward one returns the batch's mean and variance, and the
module blends those into its running statistics, so that a new momentum compiles nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tvmops import ops
from tvmops.compute.sparse_batch_norm import OPERANDS
from tvmops.ops._batch_norm import translate, translate_grad
from tvmops.torch import _library as library
from tvmops.torch._launch import Call, Launcher

_TENSORS = "Tensor values, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var"


def _call(_: bool, *arguments: Any) -> Call:
    """With a momentum of 1 the new running statistics are the batch's, if it has rows enough."""
    training, eps, unbiased = arguments[len(OPERANDS) :]
    return Call(translate, OPERANDS, (training, 1, eps, unbiased, "NC", None))


def _run(*arguments: Any) -> tuple[Tensor, ...]:
    out, *batch = _launch(*arguments)
    return out, *(batch or (out.new_empty(0), out.new_empty(0)))


def _fake(values: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    updating = rest[1] and mean is not None
    batch = (mean.new_empty(mean.shape) if updating else values.new_empty(0) for _ in range(2))
    return values.new_empty(values.shape), *batch


def _gradients_call(_: bool, *arguments: Any) -> Call:
    training, eps, rank, wanted = arguments[-4:]
    wrt = [name for name, w in zip(OPERANDS, wanted, strict=False) if w]
    return Call(translate_grad, ("grad", *OPERANDS[:5], "sums"), (training, eps, rank, "NC", wrt))


def _fake_gradients(grad: Tensor, *arguments: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, w in zip(arguments, arguments[-1], strict=False) if w]


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    *tensors, statistics, ctx.training, ctx.eps, _ = inputs
    if statistics is not None:
        raise ValueError("statistics: expected none with a gradient; use SparseSyncBatchNorm")
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*tensors[:3], *([None, None] if ctx.training else tensors[3:]))


def _backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Any, ...]:
    wanted = list(ctx.needs_input_grad[:3])
    if not any(wanted):
        return (None,) * len(ctx.needs_input_grad)
    found = _GRADIENTS(grad, *ctx.saved_tensors, None, ctx.training, ctx.eps, None, wanted)
    return library.scattered(found, wanted, len(ctx.needs_input_grad))


_launch = Launcher(6, _call)
NORMALIZE = library.define(
    f"sparse_batch_norm({_TENSORS}, Tensor? statistics, bool training, float eps, "
    "bool unbiased_running_var) -> (Tensor, Tensor, Tensor)",
    _run,
    _fake,
    _backward,
    _save,
)
_GRADIENTS = library.define(
    f"sparse_batch_norm_grad(Tensor grad, {_TENSORS}, Tensor? sums, bool training, float eps, "
    "int? rank, bool[] wanted) -> Tensor[]",
    Launcher(7, _gradients_call).__call__,
    _fake_gradients,
)
_STATISTICS = library.define(
    "sparse_batch_norm_statistics(Tensor values) -> Tensor",
    ops.sparse_batch_norm_statistics,
    lambda values: values.new_empty((3, values.shape[1]), dtype=torch.float64),
)
_SUMS = library.define(
    "sparse_batch_norm_grad_sums(Tensor grad, Tensor values) -> Tensor",
    ops.sparse_batch_norm_grad_sums,
    lambda _, values: values.new_empty((5, values.shape[1]), dtype=torch.float64),
)


def _gathered(own: Tensor, group: Any) -> Tensor:
    """Each rank's, stacked. Every backend can sum, and adding zeros is exact."""
    stack = own.new_zeros((dist.get_world_size(group), *own.shape))
    stack[dist.get_rank(group)] = own
    dist.all_reduce(stack, group=group)
    return stack


class NormalizeTogether(torch.autograd.Function):
    """`NORMALIZE` in training, over the rows of every process in a group."""

    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        weight: Any,
        bias: Any,
        mean: Any,
        variance: Any,
        eps: float,
        unbiased: bool,
        group: Any,
    ) -> tuple[Tensor, ...]:
        statistics = _gathered(_STATISTICS(values), group)
        out, *batch = NORMALIZE(
            values, weight, bias, mean, variance, statistics, True, eps, unbiased
        )
        ctx.save_for_backward(values, weight, bias)
        ctx.mark_non_differentiable(*batch)
        ctx.eps, ctx.group = eps, group
        return out, *batch

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Any, ...]:
        tensors, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
        sums, rank = _gathered(_SUMS(grad, tensors[0]), ctx.group), dist.get_rank(ctx.group)
        found = _GRADIENTS(grad, *tensors, None, None, sums, True, ctx.eps, rank, wanted)
        return library.scattered(found, wanted, 8)
