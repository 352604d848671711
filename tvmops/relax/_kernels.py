"""Which calls in a Relax graph our schedules can serve."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax, te, topi
from tvm.target import Target

from tvmops import _checks as check
from tvmops._table import OPERATORS
from tvmops._workload import TensorSpec, Workload
from tvmops.compute import deformable_conv2d
from tvmops.compute._problem import Definition, arrange, call_attrs
from tvmops.ops import _depthwise
from tvmops.relax._calls import spec_of, translated, workload_of
from tvmops.schedule._template import Scheduler
from tvmops.schedule.llvm.deformable_conv2d import TEMPLATE


@dataclass(frozen=True)
class Kernel:
    name: str
    scheduler: Scheduler
    arguments: Sequence[Any]
    compute: Callable[[Sequence[te.Tensor]], te.Tensor]
    """From a tensor for each argument."""
    tuned: bool = True


def of_operator(call: relax.Call, mod: tvm.IRModule, target: Target) -> Kernel | None:
    """One of ours, or a depthwise convolution."""
    name = getattr(call.op, "name", "")
    if name == "relax.call_tir":
        workload = workload_of(mod[call.args[0]])
        return None if workload is None else _kernel(workload, list(call.args[1].fields), target)
    if name not in ("relax.nn.conv2d", "relax.nn.conv3d") or not _keeps_its_form(call):
        return None
    attrs, (x, weight) = call.attrs, call.args
    channels = spec_of("x", x).shape[attrs.data_layout.index("C")]
    if not (
        isinstance(channels, int)
        and 1 < channels == attrs.groups
        and attrs.kernel_layout[:2] == "OI"
    ):
        return None
    if attrs.kernel_layout[2:] != "DHW"[5 - len(attrs.kernel_layout) :]:
        return None
    options = (*_window(attrs), str(attrs.data_layout), None)
    return _kernel(*translated(_depthwise.translate, {"x": x, "weight": weight}, *options), target)


def _kernel(workload: Workload, arguments: Sequence[Any], target: Target) -> Kernel:
    operator = OPERATORS[workload.op]
    return Kernel(
        workload.op,
        operator.scheduler(target),
        arguments,
        lambda tensors: operator.outs(workload, tensors)[0],
    )


def of_dense(call: relax.Call, mod: tvm.IRModule, target: Target) -> Kernel | None:
    """On a CPU TVM has no schedule for a convolution or a matrix product. Either is a deformable
    convolution with no offsets, whose schedule then copies its columns instead of sampling them."""
    name = getattr(call.op, "name", "")
    if name == "relax.nn.conv2d" and _keeps_its_form(call):
        attrs = call.attrs
        options: tuple[Any, ...] = (
            str(attrs.data_layout),
            str(attrs.kernel_layout),
            *_window(attrs),
            int(attrs.groups),
        )
        _describe_dense(spec_of("x", call.args[0]), spec_of("weight", call.args[1]), *options)
        return Kernel(
            "conv2d", _dense(target), call.args, lambda t: dense(*t, *options), tuned=False
        )
    return None


def _window(attrs: Any) -> list[tuple[int, ...]]:
    return [tuple(map(int, each)) for each in (attrs.strides, attrs.padding, attrs.dilation)]


def _keeps_its_form(call: relax.Call) -> bool:
    same_type = call.ty.dtype == call.args[0].ty.dtype
    return bool(same_type and call.attrs.out_layout == call.attrs.data_layout)


def _describe_dense(
    data: Any, kernel: Any, layout: str, kernel_layout: str, strides: Any, padding: Any,
    dilation: Any, groups: int,
) -> deformable_conv2d.Deformable:  # fmt: skip
    check.one_of("layout", layout, ("NCHW", "NHWC"))
    check.one_of("kernel_layout", kernel_layout, ("OIHW", "HWIO"))
    taps = math.prod(check.extents_of(kernel)[kernel_layout.index(axis)] for axis in "HW")
    unknown = {axis: te.var(axis) for axis in "NHW"}
    offset = TensorSpec(arrange(layout, C=2 * taps, **unknown), str(data.dtype))
    geometry = (strides, padding, dilation, 1, groups)
    return deformable_conv2d.describe(
        layout, data, offset, kernel, *geometry, border="zeros", kernel_layout=kernel_layout
    )


def dense(
    data: te.Tensor, kernel: te.Tensor, layout: str, kernel_layout: str, strides: Any, padding: Any,
    dilation: Any, groups: int,
) -> te.Tensor:  # fmt: skip
    attrs = call_attrs("dense", dict(locals()), ("data", "kernel"))
    sums = topi.nn.conv(data, kernel, strides, padding, dilation, groups, layout, kernel_layout)
    return te.compute(sums.shape, lambda *index: sums(*index), "dense", attrs=attrs)


def _dense(target: Target) -> Scheduler:
    return Scheduler(Definition(dense, _describe_dense, {}, False), TEMPLATE, target)


def matmul_as_convolution(call: relax.Call) -> relax.Expr:
    """Where the second operand is one matrix of a fixed size, as in a linear layer."""
    if getattr(call.op, "name", "") != "relax.matmul" or call.ty.dtype != call.args[0].ty.dtype:
        return call
    x, weight = map(spec_of, ("x", "weight"), call.args)
    if len(weight.shape) != 2 or not check.is_static(*weight.shape, x.shape[-1]):
        return call
    check.same_type(x=x, weight=weight)
    check.float_type("x", x.dtype)
    *batch, rows = (1, *x.shape[:-1])
    image = relax.op.reshape(call.args[0], (math.prod(batch), rows, 1, x.shape[-1]))
    kernel = relax.op.reshape(call.args[1], (1, 1, *weight.shape))
    product = relax.op.nn.conv2d(image, kernel, data_layout="NHWC", kernel_layout="HWIO")
    return relax.op.reshape(product, call.ty.shape)
