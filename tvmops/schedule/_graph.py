"""Reads a user's tensor expressions: finds the operator, and inlines the stages round it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import te, tirx

from tvmops.compute._problem import read_call

_LOAD = tvm.ir.Op.get("te.tensor_load")


def is_input(tensor: te.Tensor) -> bool:
    return isinstance(tensor.op, te.PlaceholderOp)


def position(tensor: te.Tensor, tensors: Sequence[te.Tensor]) -> int | None:
    return next((i for i, other in enumerate(tensors) if other.op.same_as(tensor.op)), None)


def upstream(tensors: Sequence[te.Tensor]) -> list[te.Tensor]:
    """`tensors` and all they are made from, operands in signature order, skipping the
    operators' inner stages."""
    found: list[te.Tensor] = []

    def visit(tensor: te.Tensor) -> None:
        if position(tensor, found) is None:
            found.append(tensor)
            call = read_call(tensor)
            sources = list(call[1].values()) if call else list(tensor.op.input_tensors)
            for source in sorted(sources, key=lambda t: not call and not _follows_operator(t)):
                visit(source)

    for tensor in tensors:
        visit(tensor)
    return found


def _follows_operator(tensor: te.Tensor) -> bool:
    return read_call(tensor) is not None or any(map(_follows_operator, tensor.op.input_tensors))


def inline(
    tensor: te.Tensor, index: Sequence[Any], load: Callable[[te.Tensor, Sequence[Any]], Any]
) -> Any:
    """The value of `tensor` at `index`, with `load` giving that of inputs and operators."""
    if is_input(tensor) or read_call(tensor):
        return load(tensor, index)
    stage = tensor.op
    if not isinstance(stage, te.ComputeOp) or len(stage.reduce_axis):
        raise ValueError(
            f"outs: expected only element-wise stages round the operator, got {stage.name!r}, "
            "a reduction or an external stage; build it as a function of its own"
        )
    values = {
        axis.var: cast_index(i, axis.var.ty) for axis, i in zip(stage.axis, index, strict=True)
    }
    body = substitute(stage.body[tensor.value_index], values)

    def expand(call: Any) -> Any:
        return inline(call.args[0], list(call.args)[1:], load) if call.op.same_as(_LOAD) else call

    return _rewrite(body, tvm.ir.Call, expand)


def substitute(expression: Any, values: dict[Any, Any]) -> Any:
    return _rewrite(expression, tirx.Var, lambda var: values.get(var, var))


def _rewrite(expression: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    return tvm_ffi.structural_map(expression, (kind, change))


def cast_index(value: Any, dtype: Any = "int32") -> Any:
    if isinstance(value, int):
        return tirx.const(value, str(dtype))
    # TVM's analyses do not see through a cast there and back.
    if isinstance(value, tirx.Cast) and str(value.value.ty).startswith("int"):
        value = value.value
    return value.astype(str(dtype))
