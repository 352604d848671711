"""Leaky ReLU: `x if x > 0 else alpha * x`."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from tvm import te, tirx

from tvmops import _checks as check
from tvmops._checks import Extent, Shaped
from tvmops.compute._problem import OneOutput, accumulator_type, call_attrs, define

_MOST_AXES = 64  # NumPy's limit


@dataclass(frozen=True)
class LeakyRelu(OneOutput):
    out_shape: tuple[Extent, ...]
    out_dtype: str
    alpha: float = field(compare=False)
    name = "leaky_relu"

    @property
    def operand_shapes(self) -> dict[str, tuple[Extent, ...]]:
        return {"x": self.out_shape}

    @property
    def flops(self) -> int:
        return math.prod(self.out_shape)

    @property
    def accumulator(self) -> str:
        return accumulator_type(self.out_dtype)

    def of(self, x: Any) -> Any:
        x = x.astype(self.accumulator)
        # TVM would fold a product with zero away, and NaN with it.
        scaled = (
            tirx.const(self.alpha, self.accumulator) * x
            if self.alpha
            else x + tirx.Select(x < 0, -x, x)
        )
        return tirx.Select(x > 0, x, scaled).astype(self.out_dtype)


def describe(x: Shaped, alpha: float = 0.01) -> LeakyRelu:
    shape = check.tensor_shape("x", x)
    largest = 3.4e38 if accumulator_type(str(x.dtype)) == "float32" else math.inf
    return LeakyRelu(shape, str(x.dtype), check.number("alpha", alpha, -largest, largest))


def leaky_relu(x: te.Tensor, alpha: float = 0.01) -> te.Tensor:
    """For any shape and any `alpha`. Put behind another operator, it fuses into that one."""
    problem = describe(x, alpha)
    attrs = call_attrs(problem.name, {"x": x, "alpha": alpha}, ["x"])
    return te.compute(x.shape, lambda *index: problem.of(x(*index)), problem.name, attrs=attrs)


define(leaky_relu, describe, {"x": [f"axis{i}" for i in range(_MOST_AXES)]})
