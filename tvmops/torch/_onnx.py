"""What the operators become while a model is exported to ONNX: standard operators only."""

from __future__ import annotations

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


def masks_from_logits(logits: Tensor, kernel: int, scale: int) -> Tensor:
    by_group = functional.pixel_shuffle(logits, scale).unflatten(1, (-1, kernel**2))
    return by_group.softmax(2, dtype=logits.dtype).flatten(1, 2)


def carafe(
    features: Tensor, masks: Tensor, kernel: int, groups: int, scale: int, from_logits: bool
) -> Tensor:
    """A product for each tap, so that no runtime has to hold every window at once."""
    if from_logits:
        masks = masks_from_logits(masks, kernel, scale)
    n, channels, height, width = features.shape
    padded = functional.pad(features, [kernel // 2] * 4)
    masks = masks.reshape(n, groups, kernel**2, height, scale, width, scale)
    terms = [
        padded[:, :, i : i + height, j : j + width].reshape(n, groups, -1, height, 1, width, 1)
        * masks[:, :, i * kernel + j, None]
        for i in range(kernel)
        for j in range(kernel)
    ]
    return sum(terms[1:], terms[0]).reshape(n, channels, height * scale, width * scale)
