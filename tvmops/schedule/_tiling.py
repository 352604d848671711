"""Small helpers for writing tiled stages on any target."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tvm import s_tir, tirx

from tvmops._checks import Extent


def ceil_div(total: Extent, part: Extent) -> Extent:
    return (total + (part - 1)) // part


def round_up(total: Extent, multiple: int) -> Extent:
    return ceil_div(total, multiple) * multiple


def divisors(number: int) -> tuple[int, ...]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return tuple(sorted({*small, *(number // d for d in small)}))


def largest_divisor(number: int, limit: int) -> int:
    return max(d for d in divisors(number) if d <= max(1, limit))


def pick(index: Any, values: Sequence[Any]) -> Any:
    """`values[index]`; the choice vanishes once the loop over `index` is unrolled."""
    picked = values[-1]
    for i in reversed(range(len(values) - 1)):
        picked = tirx.if_then_else(index == i, values[i], picked)
    return picked


def place(sch: s_tir.Schedule, name: str, loop: Any, count: int) -> list[Any]:
    """Computes the stage `name` inside `loop`, and returns its last `count` loops."""
    block = sch.get_sblock(name)
    sch.compute_at(block, loop, preserve_unit_loops=True)
    return list(sch.get_loops(block))[-count:]
