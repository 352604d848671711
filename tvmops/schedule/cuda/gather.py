"""Deformable attention, DCNv3 and DCNv4 on a GPU: some vectors of one head in each thread.

Neighbouring threads take neighbouring channels, so a corner is read as whole sectors, 16 bytes a
load. The more channels a thread has, the fewer times a point's corners are worked out.
"""

from __future__ import annotations

from tvmops._core.types import Expr
from tvmops.compute._gather import Gather, Level, or_nan
from tvmops.schedule._choice.knobs import Config, Space
from tvmops.schedule._choice.strategy import Strategy
from tvmops.schedule._shared.gather import Tables
from tvmops.schedule.cuda._chip import BLOCK_SIZES, Gpu, vector_widths
from tvmops.schedule.cuda._nests.nest import GpuNest


def _space(problem: Gather, gpu: Gpu) -> Space:
    widths = tuple(width for width in (1, 2, 4, 8, 16) if problem.depth % width == 0)
    return Space({"threads": BLOCK_SIZES[:3], "channels": widths})


def _default(problem: Gather, gpu: Gpu) -> Config:
    return {"threads": 64, "channels": vector_widths(problem.out_dtype, problem.depth)[-1]}


def levels_of(nest: GpuNest, problem: Gather) -> tuple[list[Level], Expr]:
    """Each thread checks the sizes, so the host never waits to read them."""
    levels, valid = problem.levels(nest.read)
    levels = [Level(*map(nest.hidden, level)) for level in levels]
    return levels, valid is True or levels[0].height > 0


def _emit(nest: GpuNest, problem: Gather, gpu: Gpu, config: Config) -> None:
    tables, width, dtype = Tables(nest, problem), config["channels"], problem.accumulator
    nest.block_size, nest.min_blocks_per_sm = config["threads"], 512 // config["threads"]
    for n, q, vector in nest.each(problem.batch, tables.queries.count, problem.channels // width):
        n, q, vector = map(nest.hidden, (n, q, vector))
        (levels, valid), sums, first = (
            levels_of(nest, problem),
            nest.local(dtype, width),
            vector * width,
        )
        for point in nest.loop(problem.points):
            sample = tables.sample(levels, n, q, first // problem.depth, point)
            for pixel, on_map, weight in problem.corners(sample):
                at = nest.hidden(pixel)
                values = nest.array(dtype, width, lambda i: tables.source(n, at, first + i), on_map)
                nest.multiply_add(sums, [], values, nest.let(weight))
        for lane in nest.wide(width):
            nest.store(tables.result(), [n, q, first + lane], or_nan(valid, sums(lane)))


STRATEGIES = (Strategy(_space, _default, _emit),)
