"""Moving pixels between an image, in either layout, and scratch memory that is channels last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import tvm
from tvm import te, tirx

from tvmops._core.checks import is_static
from tvmops._core.types import Buffer, Expr, Extent
from tvmops.schedule._ir.frame import elements
from tvmops.schedule._ir.graph import cast_index
from tvmops.schedule._ir.indexing import Blocks, at_most, ceil_div
from tvmops.schedule._ir.loops import Loops
from tvmops.schedule._ir.vectors import Memory, broadcast, exchange, zeros
from tvmops.schedule.llvm._chip import CACHED_BYTES, LINE_BYTES, Cpu


@dataclass(frozen=True)
class Image:
    """A tensor with its spatial axes as one: (image, channel, pixel), or the last two swapped."""

    memory: Memory
    channels_last: bool

    @property
    def channel_axis(self) -> int:
        return 2 if self.channels_last else 1

    @property
    def channels(self) -> int:
        return self.memory.shape[self.channel_axis]

    @property
    def area(self) -> Extent:
        return self.memory.shape[3 - self.channel_axis]

    def index(self, n: Expr, c: Expr, pixel: Expr) -> list[Expr]:
        return [n, pixel, c] if self.channels_last else [n, c, pixel]

    def __call__(self, n: Expr, c: Expr, pixel: Expr, lanes: int = 1, every: int = 1) -> Expr:
        """A vector along the channels, `every` apart."""
        stride = every * (1 if self.channels_last else self.area)
        return self.memory(*self.index(n, c, pixel), lanes=lanes, stride=stride)

    def pixels(self, n: Expr, c: Expr, pixel: Expr, lanes: int) -> Expr:
        stride = self.channels if self.channels_last else 1
        return self.memory(*self.index(n, c, pixel), lanes=lanes, stride=stride)


@dataclass(frozen=True)
class Patch:
    """Some channels of a run of an image's pixels."""

    image: Image
    n: Expr
    channel: Expr
    channels: int
    pixel: Expr
    pixels: Extent
    every: int = 1
    """How far apart its channels are."""
    repeats: int = 1
    """How many times each of the image's channels stands in it. `channel` counts the repeats."""


class Copies(Loops):
    """In scratch memory, pixel p's channels lie side by side from `start + p * pitch` on."""

    chip: Cpu
    _roomy: tuple[Buffer, ...] = ()

    def rows(self, name: str, dtype: str, *shape: Extent) -> Memory:
        """Scratch memory for runs of pixels, with channels last. A copy may write zeros over the
        few pixels that follow its run, so fill it in memory's order."""
        room = self.chip.lanes(dtype) * shape[-1]
        memory = self.scratch(name, dtype, math.prod(shape) + room)
        self._roomy = (*self._roomy, memory.buffer)
        return memory.view(*(self.extent("extent", extent) for extent in shape))

    def copy_in(self, patch: Patch, scratch: Memory, start: Expr, pitch: int) -> None:
        self._copy(patch, scratch.view(0), start, pitch, inward=True)

    def copy_out(self, patch: Patch, scratch: Memory, start: Expr, pitch: int) -> None:
        self._copy(patch, scratch.view(0), start, pitch, inward=False)

    def copy_in_padded(
        self, row: Patch, left: Expr, count: Extent, scratch: Memory, start: Expr, pitch: int
    ) -> tuple[Expr, Expr]:
        """`count` pixels from `left` on, with zeros beyond the row's ends. Returns where among
        them the row's own start and stop."""
        first = te.min(te.max(-left, 0), count)
        ends = first, te.max(te.min(row.pixels - left, count), first)  # for use in any scope
        left, count, start, first, stop = map(self.hidden, (left, count, start, *ends))
        own = replace(row, pixel=row.pixel + left + first, pixels=stop - first)
        self.copy_in(own, scratch, start + first * pitch, pitch)
        blocks = Blocks.of(pitch, self._lanes(scratch))
        for low, high in ((0, first), (stop, count)):
            for p in self.loop(high, start=low):
                for block in self.loop(blocks.count):
                    at = start + p * pitch + blocks.index(block, 0)
                    self.store(scratch.view(0), [at], zeros(scratch.dtype, blocks.width))
        return ends

    def streams(self, *memories: Memory) -> Expr:
        """Whether they are too large for the caches, so that it pays to `prefetch`."""
        size = sum(elements(m.shape) * tvm.DataType(m.dtype).itemsize for m in memories)
        lines = self.extent("lines", te.min(size // LINE_BYTES, 2**30))
        return lines > CACHED_BYTES // LINE_BYTES

    def prefetch(self, memory: Memory, start: Expr, count: Extent, write: bool = False) -> None:
        """Asks for the cache lines of `count` elements, which need not exist."""
        itemsize = tvm.DataType(memory.dtype).itemsize
        lines = ceil_div(count * itemsize, LINE_BYTES)
        first = cast_index(self.hidden(start), "int64") * itemsize
        for line in self.loop(lines):
            place = tirx.handle_add_byte_offset(memory.buffer.data, first + line * LINE_BYTES)
            self.emit(
                tirx.Evaluate(tirx.call_llvm_intrin("", "llvm.prefetch", place, int(write), 2, 1))
            )

    def _lanes(self, scratch: Memory) -> int:
        return self.chip.lanes(scratch.dtype)

    def _copy(self, patch: Patch, scratch: Memory, start: Expr, pitch: int, inward: bool) -> None:
        image, given = patch.image, (patch.n, patch.channel, patch.pixel, patch.pixels, start)
        n, channel, pixel, pixels, start = map(self.hidden, given)
        widest = Blocks.of(patch.channels, self._lanes(scratch))

        def by_pixel() -> None:
            for p in self.loop(pixels):
                for block in (self.unrolled if widest.count <= 4 else self.loop)(widest.count):
                    c, lanes = widest.index(block, 0), widest.width
                    inside = start + p * pitch + c
                    outside = (n, channel + c * patch.every, pixel + p)
                    if not inward:
                        value, axis = scratch(inside, lanes=lanes), image.channel_axis
                        self.store(image.memory, image.index(*outside), value, axis, patch.every)
                    elif patch.repeats == 1:
                        self.store(scratch, [inside], image(*outside, lanes, patch.every))
                    else:
                        for lane in self.vectorized(lanes):
                            own = (channel + c + lane) // patch.repeats
                            self.store(scratch, [inside + lane], image(n, own, pixel + p))

        def by_square(side: int) -> None:
            blocks = Blocks(patch.channels, side)
            for block, square in self.grid(blocks.count, ceil_div(pixels, side)):
                c = self.hidden(blocks.index(block, 0))
                p = self.hidden(at_most(square * side, pixels - side))
                outside = [
                    image.index(n, channel + (c + i) * patch.every, pixel + p) for i in range(side)
                ]
                ends = [
                    (image.memory, outside),
                    (scratch, [[start + (p + i) * pitch + c] for i in range(side)]),
                ]
                (source, reads), (target, writes) = ends if inward else reversed(ends)
                rows = self.transposed([source(*at, lanes=side) for at in reads])
                for at, row in zip(writes, rows, strict=True):
                    self.store(target, at, row)

        def by_masked_square(side: int) -> None:
            """Pixels past the run's end are masked in the image, and zero in scratch memory."""
            blocks, memory = Blocks(patch.channels, side), image.memory
            # In 64 bits, or each of a square's addresses is widened on its own.
            apart = self.opaque(cast_index(patch.every * image.area, "int64"))
            for block, square in self.grid(blocks.count, ceil_div(pixels, side)):
                c, p = blocks.index(block, 0), square * side
                mask = tirx.Ramp(0, 1, side) < broadcast(self.hidden(pixels - p), side)
                first = memory.address(image.index(n, channel + c * patch.every, pixel + p))
                first, inner = (
                    self.opaque(cast_index(at, "int64")) for at in (first, start + p * pitch + c)
                )
                one = tirx.const(1, "int64")
                outside = [tirx.Ramp(first + i * apart, one, side) for i in range(side)]
                inside = [tirx.Ramp(inner + i * pitch, one, side) for i in range(side)]
                if inward:
                    vector = f"{memory.dtype}x{side}"
                    rows = [tirx.op.masked_load(vector, memory.buffer, at, mask) for at in outside]
                    for at, row in zip(inside, self.transposed(rows), strict=True):
                        self.emit(tirx.BufferStore(scratch.buffer, row, [at]))
                    continue
                rows = self.transposed([tirx.BufferLoad(scratch.buffer, [at]) for at in inside])
                for at, row in zip(outside, rows, strict=True):
                    self.emit(tirx.Evaluate(tirx.op.masked_store(memory.buffer, row, at, mask)))

        if image.channels_last or patch.repeats > 1:
            by_pixel()
            return
        # With AVX-512's masks, one square serves a run of any length: less code, and no slow end.
        plain = image.memory.dtype == scratch.dtype and image.memory.epilogue is None
        masks = self.chip.vector_bytes == 64 and widest.width > 1 and not is_static(pixels)
        if plain and masks and any(scratch.buffer.same_as(each) for each in self._roomy):
            by_masked_square(widest.width)
            return
        # The largest square that the run can hold. One that only run time knows tries two sizes.
        sides = [side for side in (16, 8, 4, 2) if side <= widest.width]
        sides = [s for s in sides if s <= pixels][:1] if is_static(pixels) else sides[:3:2]
        too_long = True
        for side in sides:
            with self.when(te.all(too_long, pixels >= side)):
                by_square(side)
            too_long = pixels < side
        with self.when(too_long):
            by_pixel()

    def transposed(self, vectors: Sequence[Expr]) -> list[Expr]:
        rows, distance = [self.let(vector) for vector in vectors], len(vectors) // 2
        while distance:
            for i in (i for i in range(len(rows)) if not i & distance):
                swapped = exchange(rows[i], rows[i + distance], distance)
                rows[i], rows[i + distance] = map(self.let, swapped)
            distance //= 2
        return rows
