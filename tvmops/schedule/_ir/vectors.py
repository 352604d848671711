"""Memory and vector expressions for schedules."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import tvm
from tvm import tirx

from tvmops._core.types import Buffer, Expr, Extent
from tvmops.compute._problem import ravel
from tvmops.schedule._ir.graph import cast_index

# What to store for a value, given its index and the shape that the index is into.
Epilogue = Callable[[Expr, Sequence[Expr], Sequence[Extent]], Expr]


@dataclass(frozen=True)
class Memory:
    """A flat buffer under a shape. Like a TE tensor it is read by a call, so that the computes'
    formulas take either. What is read from 16 bits comes as float32."""

    buffer: Buffer
    shape: tuple[Extent, ...]
    epilogue: Epilogue | None = None

    @property
    def dtype(self) -> str:
        return str(self.buffer.dtype)

    def __call__(self, *index: Expr, lanes: int = 1, stride: Extent = 1) -> Expr:
        value = tirx.BufferLoad(self.buffer, [self.address(index, lanes, stride)])
        return cast(value, "float32") if self.dtype.endswith("float16") else value

    def address(self, index: Sequence[Expr], lanes: int = 1, stride: Extent = 1) -> Expr:
        first = cast_index(ravel(index, self.shape))
        return first if lanes == 1 else tirx.Ramp(first, cast_index(stride), lanes)

    def view(self, *shape: Extent) -> Memory:
        return replace(self, shape=shape)


def lanes_of(value: Expr) -> int:
    return int(tvm.DataType(str(value.ty)).lanes)


def cast(value: Expr, dtype: str) -> Expr:
    """Of each lane. Like `narrowed`, it goes from float64 to 16 bits by way of float32."""
    lanes = "" if lanes_of(value) == 1 else f"x{lanes_of(value)}"
    if dtype.endswith("float16"):
        value = value.astype(f"float32{lanes}")
    return value.astype(f"{dtype}{lanes}")


def with_plain_nan(value: Expr) -> Expr:
    """TVM's rounding to bfloat16 carries some NaNs, such as a GPU's, over to zero."""
    value, nan = cast(value, "float32"), tirx.const(math.nan, "float32")
    return tirx.Select(tirx.isnan(value), broadcast(nan, lanes_of(value)), value)


def broadcast(value: Expr, lanes: int) -> Expr:
    return value if lanes_of(value) == lanes else tirx.Broadcast(value, lanes)


def zeros(dtype: str, lanes: int = 1) -> Expr:
    return broadcast(tirx.const(0, dtype), lanes)


def shuffle(vectors: Sequence[Expr], lanes: Sequence[int]) -> Expr:
    """Picks `lanes` from the vectors laid end to end."""
    return tirx.Shuffle(list(vectors), [tirx.const(lane, "int32") for lane in lanes])


def exchange(a: Expr, b: Expr, distance: int) -> tuple[Expr, Expr]:
    """One step of a transposition: swaps a's odd runs of `distance` lanes with b's even ones."""
    width = lanes_of(a)
    low = [width + i - distance if i & distance else i for i in range(width)]
    return shuffle([a, b], low), shuffle([a, b], [i + distance for i in low])
