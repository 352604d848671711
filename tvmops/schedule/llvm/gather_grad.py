"""The gradients of deformable attention, DCNv3 and DCNv4 on a CPU, the same to the bit at each run.

For the coordinates, threads divide the work as in the forward pass. A few points' dots are added up
by one transposition. For the values, a job owns some heads of one image, and goes through its
queries in order, adding into a dense plane of its own. For many cores, jobs also divide levels,
channels and queries. The planes of the queries' *parts* are added up last, in a fixed order.
"""

from __future__ import annotations

import functools
import itertools
import math

from tvm import te, tirx

from tvmops._core.checks import is_static
from tvmops._core.types import Expr, Extent
from tvmops.compute._gather import Gather, Level, SampledPoint
from tvmops.compute._gradient import Gradient
from tvmops.schedule._choice.knobs import Config, Space
from tvmops.schedule._choice.strategy import Strategy
from tvmops.schedule._ir.graph import cast_index
from tvmops.schedule._ir.indexing import (
    at_least,
    at_most,
    ceil_div,
    divisors,
    even_cut,
    pick,
    powers_of_two,
)
from tvmops.schedule._ir.vectors import Memory, broadcast, cast, shuffle, zeros
from tvmops.schedule._shared.gather import Tables
from tvmops.schedule.llvm._chip import Cpu
from tvmops.schedule.llvm._nests.nest import CpuNest
from tvmops.schedule.llvm._nests.planes import PIXELS_AHEAD, Planes, Values, is_dense
from tvmops.schedule.llvm._nests.points import Points, checked_levels
from tvmops.schedule.llvm.gather import TILES, grouping, with_grouping

_MOST_VECTORS = 8
# Corners off the map are added to these, with no branch. Several, so that none waits for the last.
_SPARE_PIXELS = 16


def _lanes(problem: Gather, cpu: Cpu) -> int:
    return math.gcd(problem.depth, cpu.lanes(problem.accumulator))


def _space(gradient: Gradient[Gather], cpu: Cpu) -> Space:
    problem = gradient.forward
    vectors = divisors(problem.depth // _lanes(problem, cpu))
    choices = {
        "tile": TILES,
        "heads": divisors(problem.heads),
        "by_level": (0, 1),
        "vectors": tuple(count for count in vectors if count <= _MOST_VECTORS),
        "parts": (1, 2, 4, 8, 16),
    }
    return with_grouping(problem, choices, parts=1)


def value_jobs(problem: Gather, cpu: Cpu, config: Config) -> int:
    """For one image, at most."""
    levels = len(problem.level_points) if config["by_level"] else 1
    width = config["heads"] * config["vectors"] * _lanes(problem, cpu)
    return int(problem.channels // width * levels * config["parts"])


def _default(gradient: Gradient[Gather], cpu: Cpu) -> Config:
    """The division that ends soonest, in cycles for a query. Each job finds its heads' corners
    anew, and each part has a whole plane to clear and to add."""
    problem = gradient.forward
    images = max(1, problem.batch) if is_static(problem.batch) else 1

    def time(config: Config) -> float:
        jobs, parts = images * value_jobs(problem, cpu, config), config["parts"]
        if parts > 1 and jobs > cpu.cores:
            return math.inf
        slots, lines = config["heads"] * problem.points, config["heads"] * config["vectors"]
        share = 1 / len(problem.level_points) if config["by_level"] else 1
        finding = 40 * ceil_div(slots, cpu.lanes(problem.accumulator)) + 20
        # A wide plane's neighbourhood leaves L1.
        adding = 4 * slots * (1 + 2 * config["vectors"]) * (1 + lines / 12)
        return float(cpu.busiest(jobs) * ((finding + share * adding) / parts + 8 * lines))

    return min(_space(gradient, cpu).legal(**grouping(problem, cpu)), key=time)


def _coordinates(
    nest: CpuNest, problem: Gather, tables: Tables, levels: list[Level], config: Config
) -> None:
    dtype, depth, heads, tile = (
        problem.accumulator,
        problem.depth,
        config["tile_heads"],
        config["tile"],
    )
    lanes, corners, grad = _lanes(problem, nest.chip), problem.corner_count, tables.read("grad")
    points = Points(nest, problem, tables, levels, heads)
    planes = Planes(nest, problem, tables, heads, bool(config["copy_input"]))

    def take_dots(values: Values, q: Expr, row: Expr, head: Expr) -> None:
        for start, count, shifted in points.runs_of_points(
            values, head * depth, max(1, lanes // corners)
        ):
            slot = head * problem.points + start
            firsts = [nest.let(squares(row, 0, slot + i)) for i in range(count)]
            pixels = list(itertools.product(firsts, shifted))
            sums = [nest.register(dtype, lanes) for _ in pixels]
            for first, vectors in nest.runs(depth // lanes, 2):
                for c in ((first + i) * lanes for i in range(vectors)):
                    own = nest.let(cast(grad(n, q, (group + head) * depth + c, lanes=lanes), dtype))
                    for total, (at, memory) in zip(sums, pixels, strict=True):
                        total.add(own * cast(memory(at + c, lanes=lanes), dtype))
            for done, length in powers_of_two(len(sums), lanes):
                totals = nest.totals([total.value for total in sums[done : done + length]])
                nest.store(dots, [row, slot * corners + done], totals)

    def held(slot: Expr) -> list[Expr]:
        return [register.memory(slot - first) for register in by_pixel]

    for n, group, t in planes.tiles(tile):
        points.enter(n, t, tile, group, for_gradient=True)
        (squares,) = points.tables(
            ("int32", 1, functools.partial(points.square_start, planes.pitch))
        )
        dots = nest.scratch("dots", dtype, tile, points.padded * corners)
        found = nest.scratch("found", dtype, 3, points.padded)
        for values in planes.values():
            for q, row in points.queries((grad, group * depth, heads * depth)):
                for head in nest.loop(heads):
                    take_dots(values, q, row, head)
        for q, row in points.queries():
            for first, in_lanes in points.each_vector(q, row):
                width = points.lanes
                run = [
                    nest.let(dots(row, first * corners + i * width, lanes=width))
                    for i in range(corners)
                ]
                by_pixel = [nest.register(dtype, width) for _ in run]
                for i, register in enumerate(by_pixel):
                    register.set(shuffle(run, range(i, corners * width, corners)))
                kept = in_lanes(lambda sample, slot: points.of_corners(sample, slot, held(slot)))
                for register, value in zip(by_pixel, kept, strict=True):
                    register.set(value)
                for i, value in enumerate(
                    in_lanes(lambda sample, slot: problem.gradients(sample, held(slot)))
                ):
                    nest.store(found, [i, first], value)
            points.store_gradients(q, found)
            for key, column in problem.unused_columns:
                with nest.when(group == 0):
                    nest.store(tables.result(key), [n, q, column], zeros(dtype))


def _values(
    nest: CpuNest, problem: Gather, tables: Tables, levels: list[Level], config: Config
) -> None:
    dtype, depth, heads, tile = problem.accumulator, problem.depth, config["heads"], config["tile"]
    lanes, out, grad = (
        _lanes(problem, nest.chip),
        tables.result(problem.source),
        tables.read("grad"),
    )
    width, area, corners = config["vectors"] * lanes, out.shape[1], problem.corner_count
    points = Points(nest, problem, tables, levels, heads)
    shares = len(levels) if config["by_level"] else 1
    point_bounds = [0, *itertools.accumulate(problem.level_points[: shares - 1]), problem.points]
    pixel_bounds = [cast_index(level.start) for level in levels[:shares]] + [cast_index(area)]
    owners = nest.jobs(problem.batch, problem.heads // heads, depth // width, shares)
    # A decoder's few queries add straight into the result.
    dense = nest.extent("dense", is_dense(problem, tables)) if out.dtype == dtype else 1
    # In parts, no thread has a second job, so that its plane outlasts the loop.
    most = at_most(dense * nest.threads // at_least(owners.count, 1), config["parts"])
    parts = nest.extent("parts", at_least(most, 1)) if config["parts"] > 1 else 1
    jobs, tiles = nest.jobs(owners.count, parts), ceil_div(tables.queries.count, tile)
    count = nest.extent("planes", dense * at_most(jobs.count, nest.threads))
    planes = nest.scratch("planes", dtype, count, area + _SPARE_PIXELS, heads, width)

    def owned(owner: Expr) -> list[Expr]:
        """Its image, first head, first channel, and the bounds of its points and its pixels."""
        n, group, block, share = owners(owner)
        sides = (each[i:][:shares] for each in (point_bounds, pixel_bounds) for i in (0, 1))
        ends = [pick(share, side) for side in sides]
        return list(
            map(nest.hidden, [n, group * heads, group * heads * depth + block * width, *ends])
        )

    def corner_pixels(sample: SampledPoint, slot: Expr) -> list[Expr]:
        corners = enumerate(problem.corners(sample))
        spare = dense * (area + 4 + slot % (_SPARE_PIXELS // 4) * 4) - 4
        pitch = problem.channels + dense * (heads * width - problem.channels)
        return [tirx.Select(on_map, pixel, spare + i) * pitch for i, (pixel, on_map, _) in corners]

    def corner_weights(sample: SampledPoint, slot: Expr) -> list[Expr]:
        return [corner.weight for corner in problem.corners(sample)]

    def hand_over(
        n: Expr, channel: Expr, plane: Expr, count: Extent, low: Expr, high: Expr
    ) -> None:
        for pixel in nest.loop(high, start=low):
            ahead = out.address([n, pixel + PIXELS_AHEAD, channel])
            nest.prefetch(out, ahead, (heads - 1) * depth + width, write=True)
            for head, c in nest.grid(heads, width // lanes):
                total = nest.register(dtype, lanes)
                for part in nest.loop(count):
                    total.add(planes(plane + part, pixel, head, c * lanes, lanes=lanes))
                nest.store(out, [n, pixel, channel + head * depth + c * lanes], total.value)

    def scatter(target: Memory, pitch: int, start: Expr, tested: bool) -> None:
        for q, row in points.queries((grad, channel, (heads - 1) * depth + width)):
            for head in nest.loop(heads):
                own = (
                    grad(n, q, channel + head * depth + c, lanes=lanes)
                    for c in range(0, width, lanes)
                )
                grads = [nest.let(cast(value, dtype)) for value in own]
                sums = nest.shifted(target, start + head * pitch)
                for point in nest.loop(last_point, start=first_point):
                    for i in range(corners):
                        at = nest.let(pixels(row, i, slot := head * problem.points + point))
                        with nest.when(not tested or at >= 0):
                            weight = nest.let(broadcast(weights(row, i, slot), lanes))
                            for vector, value in enumerate(grads):
                                nest.add(sums, [at + vector * lanes], weight * value)

    if out.dtype == dtype:
        nest.clear_in_parallel(out.view(1 - dense, *out.shape))
    for (thread,) in nest.parallel(nest.threads):
        first_job, last_job = map(nest.hidden, nest.split_range(jobs.count, thread, nest.threads))
        for job in nest.loop(last_job, start=first_job):
            owner, part = map(nest.hidden, jobs(job))
            n, group, channel, first_point, last_point, low, high = owned(owner)
            for first, last in ((low, high), (area, area + _SPARE_PIXELS)):
                nest.clear(
                    planes,
                    planes.address([thread, first, 0, 0]),
                    dense * (last - first) * heads * width,
                )
            first, last = (nest.hidden(even_cut(tiles, part + i, parts)) for i in (0, 1))
            for t in nest.loop(last, start=first):
                points.enter(n, t, tile, group)
                pixels, weights = points.tables(
                    ("int32", corners, corner_pixels), (dtype, corners, corner_weights)
                )
                with nest.when(dense == 1), nest.fenced(planes):
                    scatter(planes, width, planes.address([thread, 0, 0, 0]), False)
                if out.dtype == dtype:
                    with nest.when(dense == 0), nest.fenced(out):
                        scatter(out, depth, out.address([n, 0, channel]), True)
            with nest.when(parts * dense == 1):
                hand_over(n, channel, thread, 1, low, high)
    if config["parts"] > 1:
        for owner, band in nest.parallel(owners.count * te.min(parts - 1, 1), parts):
            n, _, channel, _, _, low, high = owned(owner)
            ends = (nest.hidden(low + even_cut(high - low, band + i, parts)) for i in (0, 1))
            hand_over(n, channel, owner * parts, parts, *ends)


def _emit(nest: CpuNest, gradient: Gradient[Gather], cpu: Cpu, config: Config) -> None:
    problem = gradient.forward
    tables, levels = Tables(nest, problem), checked_levels(nest, problem)
    if gradient.wants(*problem.coordinates):
        _coordinates(nest, problem, tables, levels, config)
    if gradient.wants(problem.source):
        _values(nest, problem, tables, levels, config)


STRATEGIES = (Strategy(_space, _default, _emit),)
