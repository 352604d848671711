"""Runs an operator on arrays. Checks and kernel choice happen once for each kind of call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvmops import _checks as check
from tvmops._table import OPERATORS
from tvmops._target import target_for
from tvmops._threads import start_pool
from tvmops._workload import TensorSpec, Workload
from tvmops.compute._problem import is_idle, outputs_of
from tvmops.ops._arrays import Device, Kind, UnusableError, kind_of
from tvmops.ops._kernels import Kernel, kernel_for
from tvmops.ops._packed import PackedWeight

Specs = Mapping[str, TensorSpec]
# Checks a call, and writes it as a workload of those very specs.
Translate = Callable[..., Workload]

_MAX_PLANS = 4096


@dataclass(frozen=True)
class _Plan:
    kernel: Kernel | None
    """None if there is nothing to do."""
    order: tuple[str, ...]
    outputs: tuple[TensorSpec, ...]
    on_gpu: bool


_plans: dict[Any, _Plan] = {}


def run(
    translate: Translate, arrays: dict[str, Any], *options: Any, into: Sequence[str | None] = ()
) -> Any:
    """`arrays` are the tensors that the caller gave, by the names that errors should use.

    Returns the first result. `into` names, for each result, an array to receive it, if any.
    """
    threads = start_pool()
    kinds = {name: kind_of(name, array) for name, array in arrays.items()}
    signatures = [(name, kind.signature(arrays[name])) for name, kind in kinds.items()]
    # By their text, 1, 1.0 and True stay apart, and lists are fine.
    key = (translate, threads, repr(options), *signatures)
    plan = _plans.get(key)
    if plan is None:
        plan = _plan(translate, arrays, options)
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        _plans[key] = plan
    if not plan.on_gpu:
        return _launch(plan, arrays, kinds, into)
    with kinds[plan.order[0]].launching(arrays[plan.order[0]]):
        return _launch(plan, arrays, kinds, into)


def _launch(
    plan: _Plan, arrays: dict[str, Any], kinds: dict[str, Kind], into: Sequence[str | None]
) -> Any:
    like, kind = arrays[plan.order[0]], kinds[plan.order[0]]
    arguments, made, updated = [], None, []
    name: str | None = None
    try:
        for name in plan.order:
            arguments.append(kinds[name].readable(arrays[name]))
        for spec, name in itertools.zip_longest(plan.outputs, into):
            if name is None:
                made, writable = kind.empty(spec.shape, spec.dtype, like)
            else:
                writable, finish = kinds[name].writable(arrays[name], arguments)
                updated.append(finish)
            arguments.append(writable)
    except UnusableError as error:
        raise ValueError(f"{name}: {error}") from None
    if (kernel := plan.kernel) is not None:
        if kernel.packing is not None:
            arguments[kernel.packing.index] = arguments[kernel.packing.index]._for_kernel(kernel)
        kernel.main(*arguments)
    for finish in updated:
        finish()
    return arrays[into[0]] if into and into[0] else kind.result(made, like)


def _plan(translate: Translate, arrays: dict[str, Any], options: tuple[Any, ...]) -> _Plan:
    specs, devices = {}, {}
    for name, array in arrays.items():
        kind = kind_of(name, array)
        if isinstance(array, PackedWeight) and (name != "weight" or len(array.shape) < 4):
            raise TypeError(f"{name}: expected a NumPy array or a DLPack tensor, got PackedWeight")
        specs[name] = TensorSpec(tuple(map(int, kind.signature(array)[0])), kind.dtype(array))
        devices[name] = kind.device(array)
    target = target_for(*_one_device(devices))
    workload = translate(specs, *options)
    names = {id(spec): name for name, spec in specs.items()}
    order = tuple(names[id(spec)] for spec in workload.tensors)
    problem = OPERATORS[workload.op].problem(workload)
    prepacked = isinstance(arrays.get("weight"), PackedWeight)
    kernel = None if is_idle(problem) else kernel_for(workload, target, prepacked)
    return _Plan(kernel, order, outputs_of(problem), target.kind.name == "cuda")


def _one_device(devices: Mapping[str, Device]) -> tuple[str, Device]:
    (first, device), *others = devices.items()
    for name, other in others:
        if other != device:
            raise ValueError(
                f"{name}: expected a tensor on {device[0]}:{device[1]}, the device of {first}, "
                f"got one on {other[0]}:{other[1]}"
            )
    return first, device


def given(**arrays: Any) -> dict[str, Any]:
    """The optional arrays that are present."""
    return {name: array for name, array in arrays.items() if array is not None}


def slope_of(negative_slope: Any) -> float | None:
    return None if negative_slope is None else check.number("negative_slope", negative_slope)


def plain_padding(padding: Any) -> Any:
    return padding if isinstance(padding, str) else check.integers("padding", padding, least=0)
