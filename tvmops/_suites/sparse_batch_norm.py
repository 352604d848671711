"""Sparse batch norm in training, at point-cloud networks' sizes: alone, and with leaky ReLU."""

from __future__ import annotations

import functools
from typing import Any

import tvmops
from tvmops._suites._runtimes import on_device, to_numpy, torch_runs
from tvmops._suites._suite import ANY_DEVICE, Contender, Row, Run, Suite, ours
from tvmops._workload import Workload
from tvmops.testing._arrays import Array

_SIZES = ((16, 16), (40, 64), (20, 128), (100, 32), (100, 96), (100, 256))


def _tvmops(workload: Workload, arrays: list[Array], device: str) -> list[Run]:
    options = {**workload.kwargs, "negative_slope": workload.negative_slope}
    call = functools.partial(tvmops.ops.sparse_batch_norm, *on_device(arrays, device), **options)
    return [Run(call, to_numpy)]


def _pytorch(workload: Workload, arrays: list[Array], device: str) -> list[Run]:
    from torch.nn.functional import batch_norm, leaky_relu_

    def call(values: Any, weight: Any, bias: Any, mean: Any, variance: Any) -> Any:
        out = batch_norm(values, mean, variance, weight, bias, **workload.kwargs)
        return out if workload.negative_slope is None else leaky_relu_(out, workload.negative_slope)

    return torch_runs(call, arrays, device)


def _suite(name: str, slope: float | None, also_tuned: tuple[str, ...]) -> Suite:
    rows = tuple(
        Row(f"{k}k rows of {c}", {"size": 1000 * k, "channels": c, "negative_slope": slope})
        for k, c in _SIZES
    )
    contenders = (
        ours(_tvmops)[0],
        Contender("PyTorch", _pytorch, "peer", ("torch",), devices=ANY_DEVICE),
    )
    return Suite(name, "sparse_batch_norm", "sparse_batch_norm", list, rows, contenders, also_tuned)


SUITE = _suite("batch_norm", None, ("sparse_batch_norm_statistics",))
SUITE_LEAKY = _suite("batch_norm_leaky_relu", 0.1, ())
