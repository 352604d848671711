"""Depthwise convolution on a GPU: a run of outputs in each thread's registers.

The threads of a warp lie along the last axis in memory, so their loads coalesce, and L1 serves the
overlap between them. Each takes a few neighbouring outputs along the next axis, and so uses each
input and weight that it loads several times. Channels last, it takes a vector of channels too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tvm import tirx

from tvmops._core.types import Expr
from tvmops.compute._problem import is_sized
from tvmops.compute.depthwise_conv import Depthwise
from tvmops.schedule._choice.knobs import Config, Space
from tvmops.schedule._choice.strategy import Strategy
from tvmops.schedule._ir.indexing import ceil_div, inside
from tvmops.schedule._ir.vectors import Memory, cast
from tvmops.schedule._shared.depthwise import TapRun
from tvmops.schedule.cuda._chip import BLOCK_SIZES, Gpu, vector_widths
from tvmops.schedule.cuda._nests.nest import GpuNest

RUNS = (1, 2, 3, 4, 7, 8)
TAP_CHUNK = 8


def vectors(problem: Depthwise) -> tuple[int, ...]:
    # With a multiplier, a vector of outputs is not a vector of inputs.
    contiguous = problem.channels if problem.channels_last and problem.multiplier == 1 else 1
    return vector_widths(problem.dtype, contiguous)


def _space(problem: Depthwise, gpu: Gpu) -> Space:
    return Space({"threads": BLOCK_SIZES[:3], "run": RUNS, "vector": vectors(problem)})


def default(problem: Depthwise, gpu: Gpu) -> Config:
    """The longest run that wastes little and still leaves every SM a few blocks."""
    side, elements = 56, math.inf
    if is_sized(problem):
        side, elements = problem.window.out_size[run_axis(problem)], math.prod(problem.out_shape)
    vector = max(v for v in vectors(problem) if v <= 4 or elements / v >= 64 * gpu.sms)
    count = elements / vector
    runs = (r for r in RUNS[:4] if r == 1 or count / r >= 256 * gpu.sms)
    return {
        "threads": 128 if count >= 128 * gpu.sms else 64,
        "run": min(runs, key=lambda r: ceil_div(side, r) * (r + 2)),
        "vector": vector,
    }


def run_axis(problem: Depthwise) -> int:
    return max(0, problem.rank - (1 if problem.channels_last else 2))


def replaced(point: Sequence[Expr], axis: int, value: Expr) -> list[Expr]:
    return [value if a == axis else p for a, p in enumerate(point)]


def vector_at(nest: GpuNest, problem: Depthwise, image: Memory, lanes: int, *where: Expr) -> Memory:
    """At an image, a first channel and a point. It is zero off the map."""
    n, channel, point = where
    on_map = tirx.all(*map(inside, point, problem.parts(image.shape)[2]))
    return nest.array(
        problem.accumulator, lanes, lambda i: image(*problem.index(n, channel + i, point)), on_map
    )


def packed_weights(nest: GpuNest, problem: Depthwise) -> Memory:
    shape = (*problem.window.kernel, problem.outputs)
    return nest.packed(
        "Filter", problem.accumulator, shape, lambda w, *i: problem.weight(w, i[-1], i[:-1])
    )


def add_products(
    nest: GpuNest,
    row: TapRun,
    taps: int,
    sums: Memory,
    value: Callable[[int], Memory],
    weight: Callable[[int, Expr], Expr],
) -> None:
    """For a chunk of `taps`, from `value(step)` and `weight(tap, lane)`."""
    weights = functools.cache(
        lambda tap: nest.array(sums.dtype, sums.shape[-1], functools.partial(weight, tap))
    )
    for step, met in row.meetings(taps):
        found = value(step)
        for i, tap in met:
            nest.multiply_add(sums, [i], found, weights(tap))


def set_blocks(nest: GpuNest, config: Config) -> None:
    """Half types' vectors take twice the registers."""
    nest.block_size = config["threads"]
    nest.min_blocks_per_sm = max(1, (256 if config["vector"] > 4 else 512) // nest.block_size)


def _emit(nest: GpuNest, problem: Depthwise, gpu: Gpu, config: Config) -> None:
    window, axis, run, lanes = problem.window, run_axis(problem), config["run"], config["vector"]
    row, data = TapRun.of(window, axis, run, TAP_CHUNK), nest.read("Input")
    set_blocks(nest, config)
    out_size = [nest.extent("out_size", extent) for extent in window.out_size]
    packed, runs = packed_weights(nest, problem), ceil_div(out_size[axis], run)
    for index in nest.each(
        *problem.index(problem.batch, problem.outputs // lanes, replaced(out_size, axis, runs))
    ):
        n, vector, point = problem.parts(index)
        output, point = vector * lanes, replaced(point, axis, point[axis] * run)
        sums, channel = nest.local(problem.accumulator, run, lanes), output // problem.multiplier
        for taps in nest.grid(*replaced(window.kernel, axis, 1)):
            for first, count in nest.runs(row.taps, row.chunk):
                source = list(
                    map(window.source, range(problem.rank), point, replaced(taps, axis, first))
                )

                def value(step: int) -> Memory:
                    at = replaced(source, axis, source[axis] + step)
                    return vector_at(nest, problem, data, lanes, n, channel, at)

                def weight(tap: int, lane: Expr) -> Expr:
                    return packed(*replaced(taps, axis, first + tap), output + lane)

                add_products(nest, row, count, sums, value, weight)
        for i in range(run):
            with nest.when(point[axis] + i < out_size[axis]):
                for lane in nest.vectorized(lanes):
                    total = sums(i, lane)
                    if nest.has("bias"):
                        total += cast(nest.read("bias")(output + lane), problem.accumulator)
                    at = replaced(point, axis, point[axis] + i)
                    nest.store(nest.result(), problem.index(n, output + lane, at), total)


STRATEGIES = (Strategy(_space, default, _emit),)
