"""Where a gather's queries sample, worked out in vectors that run over their heads and points."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from tvm import te, tirx

from tvmops._core.types import Expr, Extent
from tvmops.compute._gather import Gather, Level, SampledPoint
from tvmops.compute._sampler import DIVERGED, nan_from
from tvmops.schedule._ir.graph import cast_index, substitute
from tvmops.schedule._ir.indexing import at_most, powers_of_two, round_up
from tvmops.schedule._ir.vectors import Memory, cast, shuffle, zeros
from tvmops.schedule._shared.gather import Tables
from tvmops.schedule.llvm._nests.nest import CpuNest
from tvmops.schedule.llvm._nests.planes import Values

Formulas = Callable[[SampledPoint, Expr], Sequence[Expr]]


def checked_levels(nest: CpuNest, problem: Gather) -> list[Level]:
    levels, valid = problem.levels(nest.read)
    if valid is not True:
        nest.require_here(valid, "shapes: expected sizes that add up to value's pixels")
    return [Level(*map(nest.hidden, level)) for level in levels]


class Points:
    """A *slot* is one point of one of `heads` neighbouring heads.

    A point's *square* is the two by two pixels nearest to it that are all on the map. It holds
    each corner that is, so one address and no test serve the four. In a level that is one pixel
    thin, its two sides coincide.
    """

    def __init__(
        self, nest: CpuNest, problem: Gather, tables: Tables, levels: list[Level], heads: int
    ) -> None:
        self._nest, self._problem, self._tables, self._heads = nest, problem, tables, heads
        self._levels, dtype = levels, problem.accumulator
        self.lanes = nest.chip.lanes(dtype)
        self.padded = round_up(heads * problem.points, self.lanes)
        count = len(problem.constants(levels, tirx.const(0, "int32")))
        self._constants = nest.scratch("constants", "int32", count, self.padded)
        # Along each axis: where the last square starts, and where its second pixel's weight ends.
        self._limits = nest.scratch("limits", dtype, 2, 2, self.padded)
        for slot in nest.loop(self.padded):
            constants = list(map(nest.hidden, problem.constants(levels, slot % problem.points)))
            for i, value in enumerate(constants):
                nest.store(self._constants, [i, slot], cast_index(value))
            for axis, side in enumerate(map(cast_index, problem.level_of(constants)[:2])):
                nest.store(self._limits, [axis, 0, slot], te.max(side - 2, 0))
                nest.store(self._limits, [axis, 1, slot], 2 * te.min(side - 1, 1))

    def each_vector(self, q: Expr, row: Expr) -> Iterator[tuple[Expr, Callable[..., list[Expr]]]]:
        """Of a query's slots: the first, and how to work out formulas of a sample and its slot.

        Store them only after the last, or LLVM must load and work out their shared parts again.
        """
        nest, given, lanes = self._nest, self._given, self.lanes
        query = list(map(nest.hidden, self._tables.queries(q)))

        def in_lanes(formulas: Formulas) -> list[Expr]:
            lane = te.var("lane")
            constants = [self._constants(i, first + lane) for i in range(self._constants.shape[0])]
            sample = SampledPoint(
                constants, [each(lane) for each in positions], given(row, 2, first + lane)
            )
            return [
                nest.vector(str(value.ty), lanes, lambda i: substitute(value, {lane: i}))
                for value in formulas(sample, first + lane)
            ]

        def placed(sample: SampledPoint, slot: Expr) -> list[Expr]:
            own = [given(row, axis, slot) for axis in (0, 1)]
            return self._problem.positions(sample.constants, query, own, self._for_gradient)

        for vector in nest.loop(self.padded // lanes):
            first, registers = vector * lanes, [nest.register(given.dtype, lanes) for _ in "yx"]
            positions = [register.memory for register in registers]
            for register, value in zip(registers, in_lanes(placed), strict=True):
                register.set(value)
            yield first, in_lanes

    def enter(self, n: Expr, t: Expr, tile: int, head: Expr, for_gradient: bool = False) -> None:
        """Starts on a tile of queries. A *row* is one of them."""
        nest, problem, dtype = self._nest, self._problem, self._problem.accumulator
        self._given = given = nest.scratch("given", dtype, tile, 3, self.padded)
        self._n, self._head, self._first, self._tile = n, head, t * tile, tile
        self._rows = nest.hidden(tirx.min(tile, self._tables.queries.count - t * tile))
        for q, row in self._queries():
            for i in range(3) if self._heads * problem.points < self.padded else ():
                nest.store(given, [row, i, self.padded - self.lanes], zeros(dtype, self.lanes))
            for slot, lanes, places in self._runs(head):
                pairs, weights = (
                    nest.let(cast(self._tables.read(key)(n, q, column, lanes=count), dtype))
                    for (key, column), count in zip(places[1:], (2 * lanes, lanes), strict=True)
                )
                for axis in (0, 1):
                    nest.store(
                        given, [row, axis, slot], shuffle([pairs], range(1 - axis, 2 * lanes, 2))
                    )
                nest.store(given, [row, 2, slot], weights)
        self._for_gradient = for_gradient

    def tables(self, *kinds: tuple[str, int, Formulas]) -> list[Memory]:
        """For each type, count and formulas: their values under (row, formula, slot)."""
        nest = self._nest
        found = [nest.scratch("table", dtype, self._tile, n, self.padded) for dtype, n, _ in kinds]
        for q, row in self._queries():
            for first, in_lanes in self.each_vector(q, row):
                for table, values in zip(found, [in_lanes(kind[2]) for kind in kinds], strict=True):
                    for i, value in enumerate(values):
                        nest.store(table, [row, i, first], value)
        return found

    def queries(self, *written: tuple[Memory, Expr, int]) -> Iterator[tuple[Expr, Expr]]:
        """Each query and its row. A few heads' share of a query is too short a run for the CPU to
        foresee, so this asks for the next tile's: of the coordinates, and of some (tensor, first
        column, count)."""
        problem, last = self._problem, (self._heads - 1, self._problem.points - 1)
        spans = [
            (
                self._tables.read(key),
                start,
                problem.places(*last)[i][1] + 2 - problem.places(0, 0)[i][1],
            )
            for i, (key, start) in enumerate(problem.places(self._head, 0))
            if i
        ]
        for q, row in self._queries():
            for memory, column, count in [*spans, *written] * (self._heads < problem.heads):
                self._nest.prefetch(
                    memory, memory.address([self._n, q + self._tile, column]), count
                )
            yield q, row

    def square_start(self, pitch: Extent, sample: SampledPoint, slot: Expr) -> list[Expr]:
        if self._problem.corner_count == 1:
            ((pixel, on_map, _),) = self._problem.corners(sample)
            return [tirx.Select(on_map, pixel, 0) * pitch]
        _, width, start = self._problem.level_of(sample.constants)
        y, x = self._lows(sample, slot)
        return [(start + y * width + x) * pitch]

    def square_weights(self, sample: SampledPoint, slot: Expr) -> list[Expr]:
        """Zero for a pixel that is no corner. Where that hides nothing, the sum is NaN."""
        sides = []
        if self._problem.corner_count == 1:
            return [corner.weight for corner in self._problem.corners(sample)]
        for axis, low in enumerate(self._lows(sample, slot)):
            past = sample.positions[axis] - low.astype(self._given.dtype)
            both = (1 - te.abs(past), te.min(past, self._limits(axis, 1, slot) - past))
            sides.append([te.max(each, zeros(str(past.ty))) for each in both])
        weight = nan_from(DIVERGED, sample.positions, sample.weight)
        return [weight * above * beside for above, beside in itertools.product(*sides)]

    def of_corners(self, sample: SampledPoint, slot: Expr, values: Sequence[Expr]) -> list[Expr]:
        """From a value for each pixel of the square, to one for each corner: zero off the map."""
        for axis, low in enumerate(self._lows(sample, slot) if values[1:] else ()):
            same = te.floor(sample.positions[axis]).astype("int32") == low
            values = [tirx.Select(same, v, values[i ^ (2 - axis)]) for i, v in enumerate(values)]
        pairs = zip(self._problem.corners(sample), values, strict=True)
        return [tirx.Select(corner.on_map, v, zeros(str(v.ty))) for corner, v in pairs]

    def runs_of_points(
        self, values: Values, channel: Expr, length: int
    ) -> Iterator[tuple[Expr, int, list[Memory]]]:
        """Of one level: the first point, how many, and the values from `channel` on, shifted to
        each of a square's pixels."""
        counts, first = self._problem.level_points, 0
        for (height, width, _), count in zip(self._levels, counts, strict=True):
            down, across = width * at_most(height - 1, 1), at_most(width - 1, 1)
            shifted = [
                self._nest.shifted(values.memory, values.origin + step * values.pitch + channel)
                for step in (0, across, down, down + across)[: self._problem.corner_count]
            ]
            singly = ((point, 1) for point in self._nest.rolled(count))
            for start, points in singly if length == 1 else self._nest.runs(count, length):
                yield first + start, points, shifted
            first += count

    def _lows(self, sample: SampledPoint, slot: Expr) -> list[Expr]:
        return [
            te.min(te.max(at, zeros(str(at.ty))), self._limits(axis, 0, slot)).astype("int32")
            for axis, at in enumerate(sample.positions)
        ]

    def _queries(self) -> Iterator[tuple[Expr, Expr]]:
        return ((self._first + row, row) for row in self._nest.loop(self._rows))

    def store_gradients(self, q: Expr, found: Memory) -> None:
        """From `found[y, x or weight, slot]`."""
        nest, result, n = self._nest, self._tables.result, self._n
        for slot, lanes, (_, (pairs, first), (weights, column)) in self._runs(self._head):
            if nest.wants(pairs) and lanes == 1:
                for axis in (0, 1):
                    nest.store(result(pairs), [n, q, first + 1 - axis], found(axis, slot))
            elif nest.wants(pairs):
                both = [found(axis, slot, lanes=lanes) for axis in (1, 0)]
                woven = shuffle(both, [i // 2 + i % 2 * lanes for i in range(2 * lanes)])
                nest.store(result(pairs), [n, q, first], woven)
            if nest.wants(weights):
                nest.store(result(weights), [n, q, column], found(2, slot, lanes=lanes))

    def _runs(self, head: Expr) -> Iterator[tuple[Expr, int, list[tuple[str, Expr]]]]:
        """Of slots whose coordinates are neighbours: the first, how many, and its `places`."""
        nest, problem = self._nest, self._problem
        unbroken = problem.places(1, 0) == problem.places(0, problem.points)
        heads, length = (
            (1, self._heads * problem.points) if unbroken else (self._heads, problem.points)
        )
        for own in nest.loop(heads):
            whole, rest = divmod(length, self.lanes)
            runs = ((i * self.lanes, self.lanes) for i in nest.loop(whole))
            ends = ((length - rest + done, n) for done, n in powers_of_two(rest, self.lanes))
            for point, lanes in itertools.chain(runs, ends):
                yield own * length + point, lanes, problem.places(head + own, point)
