"""A block's tile of a matrix product on tensor cores, through WMMA: 16-bit values, float32 sums.

Shared memory holds two steps. While the warps multiply one, the next one's loads are in flight, so
a step costs one barrier.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx

from tvmops._core.types import Buffer, Expr, Extent
from tvmops.schedule._ir.indexing import ceil_div
from tvmops.schedule._ir.vectors import Memory, zeros
from tvmops.schedule.cuda._chip import WARP
from tvmops.schedule.cuda._nests.nest import GpuNest

SIDE = 16
LANES = 8
"""16-bit values in one access."""
_SHAPE = (SIDE, SIDE, SIDE)
# As an access's kind. TVM cannot tell the two steps apart, and would add barriers round a read.
_UNSEEN = 0


class Source(Protocol):
    """One thread's vector of an operand, at each step."""

    def load(self, step: Expr) -> None:
        """Only starts the loads: nothing here should wait for them."""

    def value(self, lane: Expr) -> Expr: ...


# From a vector's row or column in the tile, and its depth in a step.
Operand = Callable[[Expr, Expr], Source]


class Copied:
    """`place(step)` gives an index into `memory`, and whether there is anything there."""

    def __init__(
        self, nest: GpuNest, memory: Memory, place: Callable[[Expr], tuple[Sequence[Expr], Expr]]
    ) -> None:
        self._nest, self._memory, self._place = nest, memory, place
        self._held = nest.local(memory.dtype, LANES)

    def load(self, step: Expr) -> None:
        self._nest.load_or_zero(self._held, self._memory, *self._place(step))

    def value(self, lane: Expr) -> Expr:
        return self._held(lane)


@dataclass(frozen=True)
class MatrixProduct:
    row_warps: int
    column_warps: int
    warp_rows: int
    warp_columns: int
    """These two count fragments."""
    depth: int
    """Of one step."""
    across_depth: bool = False
    """Whether the operands' vectors run along rows and columns, or else along the depth."""

    @property
    def threads(self) -> int:
        return self.row_warps * self.column_warps * WARP

    @property
    def rows(self) -> int:
        return self.row_warps * self.warp_rows * SIDE

    @property
    def columns(self) -> int:
        return self.column_warps * self.warp_columns * SIDE

    @property
    def shared_bytes(self) -> int:
        """The sums go where the operands were."""
        sums = self.rows * self.columns + 4 * max(self.rows, self.columns)
        return max(2 * 2 * self._step_values, 4 * sums)

    @property
    def _step_values(self) -> int:
        return sum(math.prod(self._stage(width)) for width in (self.rows, self.columns))

    def vectors(self, width: int) -> int:
        """How many each thread brings at a step, of an operand this wide."""
        return int(ceil_div(width * self.depth // LANES, self.threads))

    def sums(
        self,
        nest: GpuNest,
        dtype: str,
        thread: Expr,
        steps: Extent,
        operands: tuple[Operand, Operand],
        by_column: bool = False,
    ) -> Callable[[Expr, Expr], Expr]:
        """Returns how any thread reads a row and column. Neighbours in memory are those in a row,
        unless `by_column`."""
        widths, warp = (self.rows, self.columns), thread // WARP
        first = (
            warp // self.column_warps * self.warp_rows * SIDE,
            warp % self.column_warps * self.warp_columns * SIDE,
        )
        # A module's kernels must agree on the type that goes with this name.
        shared = nest.scratch(f"{dtype}_tiles", dtype, self.shared_bytes // 2, scope="shared.dyn")
        _do(nest, shared.buffer.data)  # or TVM would shrink it to the accesses that it sees
        fetches = []
        for side, (width, operand) in enumerate(zip(widths, operands, strict=True)):
            outer, inner = (self.depth, width) if self.across_depth else (width, self.depth)
            points = nest.jobs(outer, inner // LANES)
            for start in range(0, points.count, self.threads):
                a, b = points(start + thread)
                source = operand(*(a, b * LANES)[:: -1 if self.across_depth else 1])
                mine = start + self.threads <= points.count or start + thread < points.count
                fetches.append((source, mine, side, a, b * LANES))

        fragments = self.warp_rows * self.warp_columns
        sums = _fragments(nest, "accumulator", "float32", fragments)
        for i in range(fragments):
            _do(nest, tirx.tvm_fill_fragment(sums.data, *_SHAPE, i, zeros("float32")))
        for step in nest.loop(steps + 1):
            for source, mine, *_ in fetches:
                with nest.when(tirx.all(step < steps, mine)):
                    source.load(step)
            with nest.when(step > 0):
                self._multiply(nest, sums, shared, (step + 1) % 2, first)
            for source, mine, side, a, b in fetches:
                with nest.when(tirx.all(step < steps, mine)):
                    for lane in nest.wide(LANES):
                        nest.store(
                            shared, [self._place(step % 2, side, a, b + lane)], source.value(lane)
                        )
            nest.barrier()

        order = -1 if by_column else 1
        outer, inner = widths[::order]
        floats = tirx.decl_buffer([self.shared_bytes // 4], "float32", "sums", scope="shared.dyn")
        nest.emit(tirx.DeclBuffer(floats, data=shared.buffer.data))
        staged = Memory(floats, (outer, inner + 4))
        for i in range(fragments):
            at = [f + n * SIDE for f, n in zip(first, divmod(i, self.warp_columns), strict=True)]
            to = tirx.address_of(staged(*at[::order]))
            layout = "col_major" if by_column else "row_major"
            _do(nest, tirx.tvm_store_matrix_sync(sums.data, *_SHAPE, i, to, inner + 4, layout))
        nest.barrier()
        return lambda row, column: staged(*(row, column)[::order])

    def _stage(self, width: int) -> tuple[int, int]:
        """One access of padding keeps a fragment's rows in different banks."""
        return (self.depth, width + LANES) if self.across_depth else (width, self.depth + LANES)

    def _place(self, stage: Expr, side: int, outer: Expr, inner: Expr) -> Expr:
        before = side * math.prod(self._stage(self.rows))
        return stage * self._step_values + before + outer * self._pitch(side) + inner

    def _pitch(self, side: int) -> int:
        return self._stage((self.rows, self.columns)[side])[1]

    def _multiply(
        self, nest: GpuNest, sums: Buffer, shared: Memory, stage: Expr, first: Sequence[Expr]
    ) -> None:
        counts, order = (self.warp_rows, self.warp_columns), -1 if self.across_depth else 1
        layouts = ("row_major", "col_major")[::order]
        held = [
            _fragments(nest, use, shared.dtype, count)
            for use, count in zip(("matrix_a", "matrix_b"), counts, strict=True)
        ]
        for k in range(0, self.depth, SIDE):
            for side, count in enumerate(counts):
                for i in range(count):
                    at = self._place(stage, side, *(first[side] + i * SIDE, k)[::order])
                    start = tirx.tvm_access_ptr(shared.dtype, shared.buffer.data, at, 1, _UNSEEN)
                    where = (start, self._pitch(side), layouts[side])
                    _do(nest, tirx.tvm_load_matrix_sync(held[side].data, *_SHAPE, i, *where))
            for i in range(math.prod(counts)):
                a, b = divmod(i, self.warp_columns)
                factors = (held[0].data, a, held[1].data, b)
                _do(nest, tirx.tvm_mma_sync(sums.data, i, *factors, sums.data, i))


def _fragments(nest: GpuNest, use: str, dtype: str, count: int) -> Buffer:
    return nest.scratch("fragments", dtype, count * SIDE * SIDE, scope=f"wmma.{use}").buffer


def _do(nest: GpuNest, call: Expr) -> None:
    nest.emit(tirx.Evaluate(call))
