"""CARAFE on a GPU: a source pixel's phases, for a few channels, in each thread's registers.

The phases read the same window and the channels the same masks, so each value that a thread loads
is used several times. Threads lie along the last axis in memory, so loads coalesce, and L1 serves
the overlap between windows. Logits become masks in a small kernel first: every channel needs them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from tvmops._core.types import Expr
from tvmops.compute._problem import arrange, by_axis, is_sized
from tvmops.compute.carafe import Carafe
from tvmops.schedule._choice.knobs import Config, Space
from tvmops.schedule._choice.strategy import Strategy
from tvmops.schedule._ir.indexing import divisors, largest_divisor
from tvmops.schedule._ir.vectors import Memory
from tvmops.schedule._shared.carafe import softmax
from tvmops.schedule.cuda._chip import BLOCK_SIZES, Gpu, vector_widths
from tvmops.schedule.cuda._nests.nest import GpuNest


def space(problem: Carafe, gpu: Gpu) -> Space:
    return Space(
        {
            "threads": BLOCK_SIZES[:3],
            "phases": tuple(d for d in divisors(problem.phases) if d <= 9),
            "channels": tuple(d for d in (1, 2, 4, 8) if problem.group_channels % d == 0),
        }
    )


def default(problem: Carafe, gpu: Gpu) -> Config:
    """A whole vector of channels if they are last, and blocks enough for every SM."""
    most = max(4, vector_widths(problem.out_dtype)[-1] if problem.layout == "NHWC" else 0)
    channels = max(c for c in space(problem, gpu).choices["channels"] if c <= most)
    count = math.prod(problem.operand_shapes["features"]) if is_sized(problem) else math.inf
    threads = 128 if count >= 128 * gpu.sms * channels else 64
    return {"threads": threads, "phases": largest_divisor(problem.phases, 5), "channels": channels}


def channels_at(
    nest: GpuNest,
    problem: Carafe,
    image: Memory,
    count: int,
    index: Callable[[Expr], Sequence[Expr]],
    exists: Expr = True,
) -> Memory:
    """`count` neighbouring channels, each at `index(lane)`. They are zero unless it `exists`."""
    held = nest.local(problem.accumulator, count)
    with nest.when(exists):
        for lane in each_channel(nest, problem, count):
            nest.store(held, [lane], image(*index(lane)))
    return held


def each_channel(nest: GpuNest, problem: Carafe, count: int) -> Iterator[Expr]:
    return nest.wide(count) if problem.layout == "NHWC" else nest.unrolled(count)


def features_at(nest: GpuNest, problem: Carafe, count: int, *at: Expr) -> Memory:
    n, first, y, x = at

    def index(lane: Expr) -> Sequence[Expr]:
        return arrange(problem.layout, N=n, C=first + lane, H=y, W=x)

    return channels_at(nest, problem, nest.read("features"), count, index, problem.on_map(y, x))


def weights_of(nest: GpuNest, problem: Carafe) -> Callable[..., Expr]:
    """From the arguments of `Carafe.mask_index` to the mask, after any softmax."""
    given = functools.partial(problem.mask, nest.read("masks"))
    if not problem.from_logits:
        return given
    pixels = (problem.batch, *problem.size, problem.groups)
    weights = nest.scratch("weights", problem.accumulator, *pixels, problem.taps, problem.phases)
    for *pixel, phase in nest.each(*pixels, problem.phases):
        for tap in nest.loop(problem.taps):
            nest.store(weights, [*pixel, tap, phase], given(*pixel, tap, phase))
        softmax(nest, problem, weights, (*pixel, phase), 1)
    return weights


def _emit(nest: GpuNest, problem: Carafe, gpu: Gpu, config: Config) -> None:
    k, phases = problem.kernel, config["phases"]
    channels, nest.block_size = config["channels"], config["threads"]
    (height, width), weights = problem.size, weights_of(nest, problem)
    nest.min_blocks_per_sm = max(1, 256 // nest.block_size)
    extents = arrange(
        problem.layout, N=problem.batch, C=problem.channels // channels, H=height, W=width
    )
    for chunk_index, *index in nest.each(problem.phases // phases, *extents):
        at = by_axis(problem.layout, index)
        n, y, x, first = at["N"], at["H"], at["W"], at["C"] * channels
        sums, g = nest.local(problem.accumulator, phases, channels), first // problem.group_channels
        for i, j in nest.grid(k, k):
            values = features_at(nest, problem, channels, n, first, y + i - k // 2, x + j - k // 2)
            for phase in range(phases):
                weight = nest.let(weights(n, y, x, g, i * k + j, chunk_index * phases + phase))
                nest.multiply_add(sums, [phase], values, weight)
        for phase in range(phases):
            for lane in each_channel(nest, problem, channels):
                place = problem.out_index(n, first + lane, y, x, chunk_index * phases + phase)
                nest.store(nest.result(), place, sums(phase, lane))


STRATEGIES = (Strategy(space, default, _emit),)
