"""What the operators become while a model is exported to ONNX: standard operators only."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_DEFORM_CONV_SINCE = 19


class _Traced(torch.autograd.Function):
    """For the exporter that traces, `dynamo=False`."""

    @staticmethod
    def forward(ctx: Any, run: Any, attributes: dict[str, Any], *inputs: Tensor) -> Tensor:
        return run(*inputs)

    @staticmethod
    def symbolic(graph: Any, run: Any, attributes: dict[str, Any], *inputs: Any) -> Any:
        if graph.opset < _DEFORM_CONV_SINCE:
            raise ValueError(
                f"opset_version: expected at least {_DEFORM_CONV_SINCE}, for DeformConv, "
                f"got {graph.opset}"
            )
        return graph.op("DeformConv", *inputs, **{f"{k}_i": v for k, v in attributes.items()})


def deform_conv2d(operator: Any, *arguments: Any) -> Tensor:
    x, offset, weight, bias, mask, stride, padding, dilation = arguments
    outputs, group_inputs, *kernel = map(int, weight.shape)
    attributes = {
        "kernel_shape": kernel,
        "strides": stride,
        "pads": padding * 2 if len(padding) == 2 else padding,
        "dilations": dilation,
        "group": int(x.shape[1]) // group_inputs,
        "offset_group": int(offset.shape[1]) // (2 * kernel[0] * kernel[1]),
    }
    if bias is None and mask is not None:  # not every runtime takes a gap among the inputs
        bias = weight.new_zeros(outputs)
    inputs = [tensor for tensor in (x, weight, offset, bias, mask) if tensor is not None]
    if torch.jit.is_tracing():

        def run(
            x: Tensor, weight: Tensor, offset: Tensor, bias: Any = None, mask: Any = None
        ) -> Any:
            return operator(x, offset, weight, bias, mask, stride, padding, dilation)

        return _Traced.apply(run, attributes, *inputs)
    shape = (x.shape[0], outputs, *offset.shape[2:])
    return torch.onnx.ops.symbolic(
        "DeformConv", inputs, attributes, dtype=x.dtype, shape=shape, version=_DEFORM_CONV_SINCE
    )


def depthwise_conv(
    x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Sequence[int], dilation: Any
) -> Tensor:
    rank = len(stride)
    before, after = padding[:rank], padding[rank:]
    if before != after:
        x = functional.pad(x, [pad for a in reversed(range(rank)) for pad in (before[a], after[a])])
        before = [0] * rank
    convolve = functional.conv2d if rank == 2 else functional.conv3d
    return convolve(x, weight, bias, stride, before, dilation, int(x.shape[1]))


def carafe(
    features: Tensor, masks: Tensor, kernel: int, groups: int, scale: int, from_logits: bool
) -> Tensor:
    """A product for each tap and group, so that no runtime has to hold every window at once.

    It crops by padding and never reshapes: not every importer can follow arithmetic on open sizes.
    """
    if from_logits:
        masks = functional.pixel_shuffle(masks, scale)
    depth, taps, reach = int(features.shape[1]) // groups, kernel**2, (kernel - 1) * scale
    outs = []
    for g in range(groups):
        repeats = torch.tensor([g * depth + c for c in range(depth) for _ in range(scale**2)])
        enlarged = functional.pixel_shuffle(
            features.index_select(1, repeats.to(features.device)), scale
        )
        padded, weights = (
            functional.pad(enlarged, [reach // 2] * 4),
            masks[:, g * taps : (g + 1) * taps],
        )
        if from_logits:
            weights = weights.softmax(1)
        shifts = itertools.product(range(0, reach + 1, scale), repeat=2)
        terms = [
            functional.pad(padded, [-x, x - reach, -y, y - reach]) * weights[:, tap : tap + 1]
            for tap, (y, x) in enumerate(shifts)
        ]
        outs.append(sum(terms[1:], terms[0]))
    return torch.cat(outs, 1)
