"""ONNX's `DeformConv` and mmcv's nodes, for TVM's importer."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import tvm
from google.protobuf.message import DecodeError
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

from tvmops import _checks as check
from tvmops.ops import _carafe, _deformable
from tvmops.relax._calls import emit, spec_of

# Takes the node's attributes out of the dictionary as it uses them.
Converter = Callable[[Any, list[Any], dict[str, Any]], Any]


def read(path: str | os.PathLike[str]) -> onnx.ModelProto:
    try:
        model = onnx.load(path, "protobuf")
    except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
        raise ValueError(
            f"{os.fspath(path)}: expected an ONNX model, got damage ({error})"
        ) from None
    if not (model.graph.output and model.opset_import):
        raise ValueError(f"{os.fspath(path)}: expected an ONNX model, got an incomplete one")
    return model


def convert(
    model: Any,
    shapes: Mapping[str, Sequence[Any]] | None,
    *,
    keep_params_in_input: bool = False,
    sanitize_input_names: bool = True,
) -> tvm.IRModule:
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"model: expected an onnx.ModelProto or a file, got {type(model).__name__}")
    opset = next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 1)
    graph = model.graph
    if not all(node.name for node in graph.node):
        graph = copy.deepcopy(graph)
        for node in graph.node:  # so that an error can name it
            node.name = node.name or " ".join(node.output)
    importer = _Importer(dict(shapes or {}), "float32", keep_params_in_input, sanitize_input_names)
    return importer.from_onnx(graph, opset)


def _deform(
    builder: Any, values: dict[str, Any], window: Sequence[Any], groups: dict[str, int]
) -> Any:
    """`groups` has the counts of groups and of offset groups, under the node's names for them."""
    out = emit(builder, _deformable.translate, values, *window, "NCHW", "zeros", None)
    x, offset, weight = (spec_of(key, values[key]).shape for key in ("x", "offset", "weight"))
    implied = (x[1] // weight[1], offset[1] // (2 * weight[2] * weight[3]))
    for (name, given), count in zip(groups.items(), implied, strict=True):
        if given != count:
            raise ValueError(f"{name}: expected {count}, as the shapes imply, got {given}")
    return out


def _inputs(inputs: Sequence[Any], needed: int, *names: str) -> dict[str, Any]:
    if not needed <= len(inputs) <= len(names) or any(
        each is None for each in list(inputs)[:needed]
    ):
        raise ValueError(f"expected the inputs {names}, at least {needed}, got {len(inputs)}")
    return dict(zip(names, inputs, strict=False))


def _deform_conv(builder: Any, inputs: list[Any], attributes: dict[str, Any]) -> Any:
    values = _inputs(inputs, 3, "x", "weight", "offset", "bias", "mask")
    kernel = spec_of("weight", values["weight"]).shape[2:]
    if tuple(given := attributes.pop("kernel_shape", kernel)) != kernel:
        raise ValueError(f"kernel_shape: expected the weight's, {kernel}, got {given}")
    window = [attributes.pop(*pair) for pair in (("strides", 1), ("pads", 0), ("dilations", 1))]
    groups = {name: attributes.pop(name, 1) for name in ("group", "offset_group")}
    return _deform(builder, values, window, groups)


def _mmcv_deform(*names: str) -> Converter:
    def converter(builder: Any, inputs: list[Any], attributes: dict[str, Any]) -> Any:
        values = _inputs(inputs, names.index("weight") + 1, *names)
        attributes.pop("im2col_step", None)
        if bias := attributes.pop("bias", 0):
            raise ValueError(f"bias: expected 0, got {bias}")
        window = [
            attributes.pop(*pair) for pair in (("stride", 1), ("padding", 0), ("dilation", 1))
        ]
        groups = {name: attributes.pop(name, 1) for name in ("groups", "deform_groups")}
        return _deform(builder, values, window, groups)

    return converter


def _mmcv_carafe(builder: Any, inputs: list[Any], attributes: dict[str, Any]) -> Any:
    kernel, groups, scale = (
        attributes.pop(name, None) for name in ("kernel_size", "group_size", "scale_factor")
    )
    if check.number("scale_factor", scale).is_integer():  # mmcv stores it as a float
        scale = int(scale)
    values = _inputs(inputs, 2, "features", "masks")
    return emit(builder, _carafe.translate, values, kernel, groups, scale, "NCHW", False, None)


_CONVERTERS: dict[str, Converter] = {
    "DeformConv": _deform_conv,
    "MMCVDeformConv2d": _mmcv_deform("x", "offset", "weight"),
    "MMCVModulatedDeformConv2d": _mmcv_deform("x", "offset", "mask", "weight", "bias"),
    "MMCVCARAFE": _mmcv_carafe,
    "MMCVCARAFENaive": _mmcv_carafe,
}


class _Importer(ONNXGraphImporter):
    """TVM's ONNX importer takes no table of further operators, so this extends its class."""

    def _check_for_unsupported_ops(self, graph: Any) -> None:
        others = [
            onnx.NodeProto(op_type=n.op_type) for n in graph.node if n.op_type not in _CONVERTERS
        ]
        super()._check_for_unsupported_ops(onnx.GraphProto(node=others))

    def _convert_operator(self, op_name: str, inputs: Any, attrs: Any, opset: int) -> Any:
        attributes = dict(attrs)
        name = attributes.pop("tvm_custom")["name"]
        try:
            if op_name not in _CONVERTERS:
                return super()._convert_operator(op_name, inputs, attrs, opset)
            out = _CONVERTERS[op_name](self.bb, list(inputs), attributes)
            if attributes:
                raise ValueError(
                    f"expected none but its standard attributes, got {list(attributes)}"
                )
        except Exception as error:  # TVM's converters raise every kind
            raise ValueError(f"the {op_name} node {name!r}: {error}") from error
        return out
