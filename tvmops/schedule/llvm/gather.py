"""Deformable attention, DCNv3 and DCNv4 on a CPU: one pass, with nothing between it and memory.

A job is a tile of queries for a few heads. Vectors over those heads' points find where each
samples, and with what weights. Each head then adds up its pixels' channels in registers.

A pixel that is no corner of its point is read with a weight of zero, so the hot loop has no branch.
That is exact unless the pixel is infinite. A tile whose result holds a NaN is therefore done
again, corner by corner.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from tvm import tirx

from tvmops._core.types import Expr
from tvmops.compute._gather import Gather, Level
from tvmops.schedule._choice.knobs import Config, Space
from tvmops.schedule._choice.strategy import Strategy
from tvmops.schedule._ir.indexing import Blocks, divisors, round_up
from tvmops.schedule._ir.vectors import broadcast, cast, zeros
from tvmops.schedule._shared.gather import Tables
from tvmops.schedule.llvm._chip import BUSY_SUMS, Cpu
from tvmops.schedule.llvm._nests.nest import CpuNest
from tvmops.schedule.llvm._nests.planes import Planes, Values
from tvmops.schedule.llvm._nests.points import Points, checked_levels

TILES = (1, 4, 16, 32)


def grouping(problem: Gather, cpu: Cpu) -> Config:
    """The fewest heads whose points nearly fill their vectors. A long tile's tables crowd L1, and
    a decoder has only 300 queries to share out."""
    lanes = cpu.lanes(problem.accumulator)

    def fills(heads: int) -> bool:
        slots = heads * problem.points
        return slots >= 0.75 * round_up(slots, lanes) and heads * problem.depth >= lanes

    heads = next(filter(fills, divisors(problem.heads)), problem.heads)
    tile = 16 if cpu.cores <= 4 and heads * problem.points <= 16 else 4
    return {"tile": tile, "tile_heads": heads, "copy_input": int(heads < problem.heads)}


def with_grouping(problem: Gather, choices: dict[str, tuple[int, ...]], **added: int) -> Space:
    return Space(
        choices | {"tile_heads": divisors(problem.heads), "copy_input": (0, 1)},
        added={"tile_heads": problem.heads, "copy_input": 0, **added},
    )


def _space(problem: Gather, cpu: Cpu) -> Space:
    choices = {"tile": TILES, "vectors": (1, 2, 4, 8), "chains": (1, 2, 4), "unroll": (1, 4, 9)}
    return with_grouping(problem, choices)


def _default(problem: Gather, cpu: Cpu) -> Config:
    """Eight independent sums hide a multiply-add's latency. With NEON's narrow vectors, LLVM would
    load all the unrolled points ahead and spill them."""
    lanes = cpu.lanes(problem.accumulator)
    widest = min(max(32, 4 * lanes), BUSY_SUMS * lanes)
    vectors = max(1, Blocks.of(problem.depth, widest).width // lanes)
    return {
        "vectors": vectors,
        "chains": min(4, BUSY_SUMS // vectors),
        "unroll": 4 if cpu.lanes("float32") > 4 else 1,
        **grouping(problem, cpu),
    }


def _carefully(
    nest: CpuNest, problem: Gather, tables: Tables, levels: list[Level], *at: Expr
) -> None:
    (n, q, head), dtype = at, problem.accumulator
    for d in nest.loop(problem.depth):
        total, c = nest.register(dtype), head * problem.depth + d
        for point in nest.loop(problem.points):
            sample = tables.sample(levels, n, q, head, point)
            for pixel, on_map, weight in problem.corners(sample):
                value = cast(tables.source(n, pixel, c), dtype)
                total.add(weight * tirx.if_then_else(on_map, value, zeros(dtype)))
        nest.store(tables.result(), [n, q, c], total.value)


def _emit(nest: CpuNest, problem: Gather, cpu: Cpu, config: Config) -> None:
    tables, levels = Tables(nest, problem), checked_levels(nest, problem)
    dtype, depth, heads, tile = (
        problem.accumulator,
        problem.depth,
        config["tile_heads"],
        config["tile"],
    )
    points = Points(nest, problem, tables, levels, heads)
    planes = Planes(nest, problem, tables, heads, bool(config["copy_input"]))
    blocks = Blocks.of(depth, config["vectors"] * points.lanes)
    lanes, chains = min(blocks.width, points.lanes), min(config["chains"], problem.corner_count)
    starts = range(0, blocks.width, lanes)

    def summed(values: Values, row: Expr, head: Expr, first: Expr) -> Iterator[Expr]:
        sums = [[nest.register(dtype, lanes) for _ in starts] for _ in range(chains)]
        for start, count, shifted in points.runs_of_points(values, first, config["unroll"]):
            for point in nest.unrolled(count):
                slot = head * problem.points + start + point
                at = nest.let(squares(row, 0, slot))
                for i, memory in enumerate(shifted):
                    weight = nest.let(broadcast(weights(row, i, slot), lanes))
                    for c, total in zip(starts, sums[i % chains], strict=True):
                        total.add(weight * cast(memory(at + c, lanes=lanes), dtype))
        for chained in zip(*sums, strict=True):
            yield nest.let(functools.reduce(tirx.Add, (each.value for each in chained)))

    for n, group, t in planes.tiles(tile):
        points.enter(n, t, tile, group)
        squares, weights = points.tables(
            ("int32", 1, functools.partial(points.square_start, planes.pitch)),
            (dtype, problem.corner_count, points.square_weights),
        )
        check = nest.register(dtype, lanes)
        for values in planes.values():
            for q, row in points.queries((tables.result(), group * depth, heads * depth)):
                for head, block in nest.grid(heads, blocks.count):
                    first = head * depth + blocks.index(block, 0)
                    for c, total in zip(starts, summed(values, row, head, first), strict=True):
                        nest.store(tables.result(), [n, q, group * depth + first + c], total)
                        check.add(total)
        with nest.when(tirx.isnan(nest.totals([check.value]))):
            for q, _ in points.queries():
                for head in nest.loop(heads):
                    _carefully(nest, problem, tables, levels, n, q, group + head)


STRATEGIES = (Strategy(_space, _default, _emit),)
