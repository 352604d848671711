"""Products of matrices with two bfloat16 numbers in each 32-bit element, along their depth.

A chip multiplies and adds both at once: in vectors, or in Intel's *tiles* of 16 by 16 elements.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import tvm
from tvm import tirx

from tvmops._core.instructions import ARCH_PRCTL
from tvmops._core.types import Expr, Extent
from tvmops.schedule._ir.graph import cast_index
from tvmops.schedule._ir.indexing import ceil_div, largest_divisor
from tvmops.schedule._ir.vectors import Memory, broadcast, lanes_of
from tvmops.schedule.llvm._chip import IN_TILES, TILE_BLOCK, TILE_SIDE
from tvmops.schedule.llvm._nests.nest import CpuNest

# TVM turns its bfloat16 into integers before LLVM sees it, so it cannot call these itself.
_WRAPPER = """
declare <{n} x float> @{name}(<{n} x float>, <{m} x bfloat>, <{m} x bfloat>)
define linkonce_odr <{n} x float> @tvmops_dot(<{n} x float> %sum, <{n} x i32> %a, <{n} x i32> %b) {{
  %x = bitcast <{n} x i32> %a to <{m} x bfloat>
  %y = bitcast <{n} x i32> %b to <{m} x bfloat>
  %new = call <{n} x float> @{name}(<{n} x float> %sum, <{m} x bfloat> %x, <{m} x bfloat> %y)
  ret <{n} x float> %new
}}
"""
_REQUEST_PERMISSION, _TILE_DATA = 0x1023, 18
# Palette 1, with eight tiles of 16 rows of 64 bytes.
_TILE_CONFIGURATION = (1, 0, 0, 0, *[0x00400040] * 4, 0, 0, 0, 0, 0x10101010, 0x10101010, 0, 0)


class Matrix(NamedTuple):
    memory: Memory
    start: Expr
    pitch: int

    def at(self, row: Expr, column: Expr) -> Expr:
        return self.start + row * self.pitch + column

    def __call__(self, row: Expr, column: Expr, lanes: int = 1) -> Expr:
        return self.memory.view(0)(self.at(row, column), lanes=lanes)


def paired(low: Expr, high: Expr) -> Expr:
    """Of two float32 numbers, each rounded to the nearest."""
    lanes = lanes_of(low)

    def word(number: int) -> Expr:
        return broadcast(tirx.const(number, "uint32"), lanes)

    def rounded(value: Expr) -> Expr:
        bits = tirx.reinterpret(str(word(0).ty), value)
        nearest = bits + word(0x7FFF) + ((bits >> word(16)) & word(1))
        return tirx.Select(tirx.isnan(value), bits, nearest)  # whose carry could make it a zero

    return (rounded(low) >> word(16)) | (rounded(high) & word(0xFFFF0000))


def prepare(nest: CpuNest, way: int) -> None:
    """Once in a kernel, outside any parallel loop. Linux lends the tiles only when asked."""
    if way == IN_TILES:
        words = (tirx.const(n, "int64") for n in (ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
        status = nest.opaque(tirx.call_extern("int64", "syscall", *words))
        message = "Linux refused this process the AMX tiles, as it does if a signal stack is small"
        nest.require_here(status == 0, message)


@contextlib.contextmanager
def multiplying(nest: CpuNest, way: int) -> Iterator[None]:
    """Surrounds one job's products."""
    if way == IN_TILES:
        configuration = nest.scratch("configuration", "int32", len(_TILE_CONFIGURATION))
        for i, word in enumerate(_TILE_CONFIGURATION):
            nest.store(configuration, [i], tirx.const(word, "int32"))
        _call(nest, "ldtilecfg", configuration.buffer.data)
        yield
        _call(nest, "tilerelease")
    elif way:
        lanes = nest.chip.lanes("float32")
        source = _WRAPPER.format(name=nest.chip.bfloat16_dot, n=lanes, m=2 * lanes)
        with nest.attribute("pragma_import_llvm", tvm.ir.StringImm(source)):
            yield
    else:
        yield


def multiply(
    nest: CpuNest, way: int, left: Matrix, right: Matrix, out: Matrix,
    shape: tuple[Extent, int, int], block: tuple[int, int], add: bool = True,
) -> None:  # fmt: skip
    """`shape` is the rows, the depth and the columns. `block` is the rows and columns that vectors
    take at once. The last block's spare rows are worked out too."""
    if way == IN_TILES:
        _in_tiles(nest, left, right, out, shape, add)
        return
    (rows, depth, columns), (height, width), lanes = shape, block, nest.chip.lanes("float32")
    unroll = largest_divisor(depth, 4)
    for across, down in nest.grid(columns // width, ceil_div(rows, height)):
        for row, column, value in nest.product(
            (height, width // lanes, lanes),
            "float32",
            (k * unroll + i for k in nest.loop(depth // unroll) for i in nest.unrolled(unroll)),
            lambda k, row: [left(down * height + row, k)],
            lambda k, column: right(k, across * width + column, lanes),
            lambda total, a, b: tirx.call_pure_extern(str(total.ty), "tvmops_dot", total, a, b),
        ):
            at = out.at(down * height + row, across * width + column)
            (nest.add if add else nest.store)(out.memory.view(0), [at], value)


def _in_tiles(
    nest: CpuNest,
    left: Matrix,
    right: Matrix,
    out: Matrix,
    shape: tuple[Extent, int, int],
    add: bool,
) -> None:
    """Tiles 0 to 3 hold sums, 4 and 5 the left side, and 6 and 7 the right."""

    def move(name: str, tile: int, matrix: Matrix, row: Expr, column: Expr) -> None:
        offset = 4 * cast_index(matrix.at(row, column), "int64")
        place = tirx.handle_add_byte_offset(matrix.memory.buffer.data, offset)
        _call(nest, name, tile, place, tirx.const(4 * matrix.pitch, "int64"))

    (rows, depth, columns), quarters = shape, list(itertools.product((0, 1), repeat=2))
    for across, down in nest.grid(columns // TILE_BLOCK, ceil_div(rows, TILE_BLOCK)):
        tops, lefts = ([(2 * at + i) * TILE_SIDE for i in (0, 1)] for at in (down, across))
        for tile, (i, j) in enumerate(quarters):
            if add:
                move("tileloadd64", tile, out, tops[i], lefts[j])
            else:
                _call(nest, "tilezero", tile)
        for k in nest.loop(depth // TILE_SIDE):
            for tile, (i, j) in enumerate(quarters):
                if not j:
                    move("tileloadd64", 4 + i, left, tops[i], k * TILE_SIDE)
                if not i:
                    move("tileloadd64", 6 + j, right, k * TILE_SIDE, lefts[j])
                _call(nest, "tdpbf16ps", tile, 4 + i, 6 + j)
        for tile, (i, j) in enumerate(quarters):
            move("tilestored64", tile, out, tops[i], lefts[j])


def _call(nest: CpuNest, name: str, *arguments: Expr) -> None:
    given = (tirx.const(a, "int8") if isinstance(a, int) else a for a in arguments)
    nest.emit(tirx.Evaluate(tirx.call_llvm_intrin("", f"llvm.x86.{name}", *given)))
