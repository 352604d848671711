"""What a compute tells its schedule: a checked description of the call, and its operands."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from tvm import te

from tvmops._checks import Extent

_Item = TypeVar("_Item")


class Problem(Protocol):
    """One checked call of an operator, without its data.

    Problems are frozen dataclasses. Two that compare equal share their tuning records, so a field
    that does not bear on the best knobs is declared with `compare=False`.
    """

    @property
    def name(self) -> str:
        """The operator's name in the table."""

    @property
    def out_shape(self) -> tuple[Extent, ...]: ...

    @property
    def operand_shapes(self) -> dict[str, tuple[Extent, ...]]:
        """The shape that each tensor argument of the compute must have."""

    @property
    def out_dtype(self) -> str: ...

    @property
    def flops(self) -> int: ...


@dataclass(frozen=True)
class Definition:
    """A compute, and the function that checks the same arguments and describes the call."""

    compute: Callable[..., Any]
    describe: Callable[..., Problem]
    axes: Mapping[str, Sequence[str | None]]
    """For each operand, names for the extents that may be left open until run time."""

    @property
    def name(self) -> str:
        return self.compute.__name__


def open_axes(layout: str, prefix: str = "") -> tuple[str | None, ...]:
    """All but the channels. `prefix` tells one grid of pixels from another."""
    return tuple(None if a == "C" else "N" if a == "N" else prefix + a for a in layout)


def accumulator_type(*dtypes: str) -> str:
    return "float64" if "float64" in dtypes else "float32"


def arrange(layout: str, **axes: _Item) -> tuple[_Item, ...]:
    """Puts values named by axis letter into the order of `layout`."""
    return tuple(axes[letter] for letter in layout)


def by_axis(layout: str, values: Sequence[_Item]) -> dict[str, _Item]:
    return dict(zip(layout, values, strict=True))


def call_attrs(
    name: str, operands: Mapping[str, te.Tensor | None], options: Mapping[str, Any]
) -> dict[str, Any]:
    """Attributes for an operator's last stage, from which `read_call` recovers the call."""
    given = {key: tensor for key, tensor in operands.items() if tensor is not None}
    call = json.dumps([name, list(given), options], default=_plain)
    return {"tvmops_call": call, "tvmops_operands": list(given.values())}


def read_call(tensor: te.Tensor) -> tuple[str, dict[str, te.Tensor], dict[str, Any]] | None:
    """The name, operands and options of the operator that `tensor` is the result of, if any."""
    if not isinstance(tensor.op, te.ComputeOp) or "tvmops_call" not in tensor.op.attrs:
        return None
    name, keys, options = json.loads(tensor.op.attrs["tvmops_call"])
    return name, dict(zip(keys, tensor.op.attrs["tvmops_operands"], strict=True)), options


def _plain(value: Any) -> Any:
    """NumPy's and TVM's integers and sequences, as JSON takes them."""
    return list(value) if hasattr(value, "__len__") else int(value)
