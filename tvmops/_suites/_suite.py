"""What a suite is: real layer shapes, and each contender's way of running them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tvmops._workload import Workload
from tvmops.testing._arrays import Array

ANY_DEVICE = ("cpu", "cuda")


@dataclass(frozen=True)
class Row:
    label: str
    sizes: Mapping[str, Any]
    """For the operator's `workload`."""
    hints: Mapping[str, Any] = field(default_factory=dict)
    """For the operator's `inputs`."""


@dataclass(frozen=True)
class Run:
    """`call` is timed; `result` turns what it returns into an array in the workload's layout."""

    call: Callable[[], Any]
    result: Callable[[Any], Array] = lambda value: value
    expected: Array | None = None
    """Given by a contender that can only compute something close to the workload."""


@dataclass(frozen=True)
class Contender:
    name: str
    prepare: Callable[[Workload, list[Array], str], list[Run]]
    """From a workload, its inputs and a device: one run for each setting worth trying."""
    role: str = "peer"
    """"ours"; "peer"; "scale", which computes something else; or "stand-in" for absent peers."""
    packages: tuple[str, ...] = ()
    channels_first: bool = True
    """Which of the suite's operators gives it its workloads."""
    devices: tuple[str, ...] = ("cpu",)


@dataclass(frozen=True)
class Suite:
    name: str
    channels_last: str
    channels_first: str
    to_channels_first: Callable[[list[Array]], list[Array]]
    """The same inputs for the other operator."""
    rows: tuple[Row, ...]
    contenders: tuple[Contender, ...]

    also_tuned: tuple[str, ...] = ()
    """Other operators that take the rows' sizes."""

    @property
    def operators(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.channels_last, self.channels_first, *self.also_tuned)))


def ours(prepare: Callable[[Workload, list[Array], str], list[Run]]) -> tuple[Contender, ...]:
    """Ourselves: channels last, with the kernel that serves every size, and channels first."""
    any_size = functools.partial(_with_any_size, prepare)
    return (
        Contender("tvmops", prepare, "ours", channels_first=False, devices=ANY_DEVICE),
        Contender("tvmops, any size", any_size, "ours", channels_first=False, devices=ANY_DEVICE),
        Contender("tvmops, channels first", prepare, "ours", devices=ANY_DEVICE),
    )


def _with_any_size(prepare: Callable[..., list[Run]], *arguments: Any) -> list[Run]:
    from tvmops.ops import _kernels

    _kernels.SIZED_KERNELS = 0  # in this contender's own process
    return prepare(*arguments)
