"""Sparse batch norm's gradients in NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from tvmops.testing._arrays import Array
from tvmops.testing._gradient import chosen
from tvmops.testing.sparse_batch_norm import sparse_batch_norm_statistics_python


def sparse_batch_norm_grad_sums_python(
    grad: Array, values: Array, *, data_format: str = "NDHWC"
) -> Array:
    """The reference for `tvmops.compute.sparse_batch_norm_grad_sums`."""
    statistics, wide = sparse_batch_norm_statistics_python(values), grad.astype(float)
    product = (wide * (values.astype(float) - statistics[1])).sum(axis=0)
    return np.stack([*statistics, wide.sum(axis=0), product])


def sparse_batch_norm_grad_python(
    grad: Array,
    values: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    *,
    training: bool,
    eps: float = 1e-5,
    sums: Array | None = None,
    rank: int | None = None,
    data_format: str = "NDHWC",
    wrt: Any = None,
) -> tuple[Array, ...]:
    """The reference for `tvmops.compute.sparse_batch_norm_grad`. It works in float64."""
    if sums is None:
        sums = sparse_batch_norm_grad_sums_python(grad, values)[None]
    counts, means, squares, grads, products = sums.swapaxes(0, 1)
    rows = max(1, counts[:, 0].sum())
    mean = (counts * means).sum(axis=0) / rows
    variance = (squares + counts * (means - mean) ** 2).sum(axis=0) / rows
    if not training and running_mean is not None and running_var is not None:
        mean, variance = running_mean.astype(float), running_var.astype(float)
    deviation, wide = np.sqrt(variance + eps), grad.astype(float)
    normal, centred = (values.astype(float) - mean) / deviation, wide
    if training:
        along_normal = (products + (means - mean) * grads).sum(axis=0) / deviation
        centred = wide - (grads.sum(axis=0) + normal * along_normal) / rows
    exact = {
        "values": centred / deviation * (1 if weight is None else weight.astype(float)),
        "weight": (wide * normal).sum(axis=0),
        "bias": wide.sum(axis=0),
    }
    return chosen(wrt, {"values": values, "weight": weight, "bias": bias}, exact)
