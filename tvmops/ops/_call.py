"""Runs an operator on arrays. Checks and kernel choice happen once for each kind of call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tvmops._table import OPERATORS
from tvmops._target import target_for
from tvmops._threads import start_pool
from tvmops._workload import TensorSpec, Workload
from tvmops.ops._arrays import Device, Kind, StridedError, kind_of
from tvmops.ops._kernels import Kernel, kernel_for
from tvmops.ops._packed import PackedWeight

Specs = Mapping[str, TensorSpec]
# Checks a call, and writes it as a workload of those very specs.
Translate = Callable[..., Workload]

_MAX_PLANS = 4096


@dataclass(frozen=True)
class _Plan:
    kernel: Kernel | None
    """None if the result is empty."""
    order: tuple[str, ...]
    out_shape: tuple[int, ...]
    out_dtype: str
    on_gpu: bool


_plans: dict[Any, _Plan] = {}


def run(translate: Translate, arrays: dict[str, Any], *options: Any) -> Any:
    """`arrays` are the tensors that the caller gave, by the names that errors should use."""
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

    like, kind = arrays[plan.order[0]], kinds[plan.order[0]]
    out = kind.empty(plan.out_shape, plan.out_dtype, like)
    if plan.on_gpu:
        with kind.launching(like):
            _launch(plan, arrays, kinds, kind.readable(out))
    else:
        _launch(plan, arrays, kinds, kind.readable(out))
    return kind.result(out, like)


def _launch(plan: _Plan, arrays: dict[str, Any], kinds: dict[str, Kind], out: Any) -> None:
    if (kernel := plan.kernel) is None:
        return
    inputs = []
    for name in plan.order:
        try:
            inputs.append(kinds[name].readable(arrays[name]))
        except StridedError as error:
            raise ValueError(f"{name}: {error}") from None
    if kernel.packing is not None:
        inputs[kernel.packing.index] = inputs[kernel.packing.index]._for_kernel(kernel)
    kernel.main(*inputs, out)


def _plan(translate: Translate, arrays: dict[str, Any], options: tuple[Any, ...]) -> _Plan:
    specs, devices = {}, {}
    for name, array in arrays.items():
        kind = kind_of(name, array)
        if isinstance(array, PackedWeight) and name != "weight":
            raise TypeError(f"{name}: expected a NumPy array or a DLPack tensor, got PackedWeight")
        specs[name] = TensorSpec(tuple(map(int, kind.signature(array)[0])), kind.dtype(array))
        devices[name] = kind.device(array)
    target = target_for(*_one_device(devices))
    workload = translate(specs, *options)
    names = {id(spec): name for name, spec in specs.items()}
    order = tuple(names[id(spec)] for spec in workload.tensors)
    problem = OPERATORS[workload.op].problem(workload)
    kernel = None
    if 0 not in problem.out_shape:
        prepacked = isinstance(arrays.get("weight"), PackedWeight)
        kernel = kernel_for(workload, target, prepacked)
    return _Plan(kernel, order, problem.out_shape, problem.out_dtype, target.kind.name == "cuda")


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
