"""Sparse batch norm on a GPU: two coalesced passes over the values, with no atomics.

In the first, a thread takes a vector of every so-many-th row, and sums its deviations and their
squares. Shuffles and a small kernel add those up in a fixed order, so a rerun gives the same bits.
Another makes three coefficients a channel. In the second pass a thread normalises one vector.
"""

from __future__ import annotations

from tvmops.compute._problem import is_sized
from tvmops.schedule._choice.knobs import Config, Space
from tvmops.schedule._choice.strategy import Strategy
from tvmops.schedule._shared import batch_norm as shared
from tvmops.schedule.cuda._chip import BLOCK_SIZES, Gpu, vector_widths
from tvmops.schedule.cuda._nests.nest import GpuNest

_FAN_INS = (1, 2, 4, 8, 16, 32, 64, 128)


def _space(problem: shared.Problem, gpu: Gpu) -> Space:
    """The rows are dealt out among `fan_in` squared threads a channel."""
    vectors = vector_widths(problem.dtype, problem.channels)
    choices = {"threads": BLOCK_SIZES, "vector": vectors, "fan_in": _FAN_INS}
    return Space(
        choices, promising=lambda c: c["fan_in"] ** 2 * problem.channels <= 2**21 * c["vector"]
    )


def _default(problem: shared.Problem, gpu: Gpu) -> Config:
    """Enough threads to fill the GPU, while each still has a few rows."""
    vector = _space(problem, gpu).choices["vector"][-1]
    wanted = gpu.sms * gpu.threads * vector // problem.channels
    if is_sized(problem):
        wanted = min(wanted, problem.rows // 2)
    fan_in = max(f for f in _FAN_INS if f == 1 or f * f <= wanted)
    return {"threads": 256, "vector": vector, "fan_in": fan_in}


def vectors_of(nest: GpuNest, config: Config) -> shared.Vectors:
    nest.block_size, nest.column_lanes = config["threads"], (lanes := config["vector"])
    nest.min_blocks_per_sm = 1
    return lambda rows, width: ((r, v * lanes, lanes) for r, v in nest.each(rows, width // lanes))


def _emit(nest: GpuNest, problem: shared.Problem, gpu: Gpu, config: Config) -> None:
    nest.row_splits = config["fan_in"] ** 2
    shared.emit(nest, problem, vectors_of(nest, config))


STRATEGIES = (Strategy(_space, _default, _emit),)
