"""Leaky ReLU on arrays."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tvmops._core.types import Tensor
from tvmops._runtime.arrays import adapter_of
from tvmops.compute.leaky_relu import LEAKY_RELU, LEAKY_RELU_GRAD
from tvmops.ops._call import run


def leaky_relu(x: Tensor, alpha: float = 0.01, *, out: Tensor = None) -> Tensor:
    """`x if x > 0 else alpha * x`. It fills and returns any `out`, which may be `x`."""
    if type(x) is np.ndarray and x.flags.c_contiguous:
        return run(LEAKY_RELU, (x,), None if out is None else {0: ("out", out)}, alpha=alpha)
    x, target, restore = _in_memory_order(x, "out", out)
    result = run(LEAKY_RELU, (x,), None if out is None else {0: ("out", target)}, alpha=alpha)
    return restore(result) if out is None else out


def leaky_relu_grad(
    grad: Tensor, x: Tensor, alpha: float = 0.01, *, from_output: bool = False
) -> Tensor:
    """`grad if x > 0 else alpha * grad`.

    After a call in place only the result is left: pass that as `x`, with `from_output`.
    """
    x, grad, restore = _in_memory_order(x, "grad", grad)
    return restore(run(LEAKY_RELU_GRAD, (grad, x), alpha=alpha, from_output=from_output))


def _in_memory_order(
    x: Tensor, name: str, other: Tensor
) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
    """Any layout is the same to an element-wise operator, so it copies nothing. Returns both arrays
    with their axes in the order of x's memory, and what puts a result's axes back."""
    adapter = adapter_of("x", x)
    order = adapter.memory_order(x)
    alike = other is None or (
        adapter_of(name, other) is adapter and order and other.shape == x.shape
    )
    if order is None or not alike:
        return x, other, lambda result: result
    back = [order.index(axis) for axis in range(len(order))]
    other = None if other is None else adapter.permuted(other, order)
    return adapter.permuted(x, order), other, lambda result: adapter.permuted(result, back)
