"""CARAFE's gradients in NumPy."""

from __future__ import annotations

import numpy as np

from tvmops.testing import carafe as forward
from tvmops.testing._arrays import Array
from tvmops.testing._gradient import channels_first, reference_of


def _channels_last(
    grad: Array,
    features: Array,
    masks: Array,
    kernel_size: int,
    group_size: int,
    scale_factor: int,
    from_logits: bool,
) -> dict[str, Array]:
    batch, height, width, channels = features.shape
    k, groups, s, depth = kernel_size, group_size, scale_factor, channels // group_size
    weights = forward.weights_of(masks, features.shape, k, groups, s, from_logits)
    padded = np.pad(features.astype(float), [(0, 0), *[(k // 2, k // 2)] * 2, (0, 0)])
    d_padded, d_weights = np.zeros_like(padded), np.zeros(weights.shape)
    for n, y in np.ndindex(batch, height):
        phases = grad[n, y * s : (y + 1) * s].reshape(s, width, s, groups, depth)
        phases = phases.transpose(1, 3, 0, 2, 4).reshape(width, groups, s * s, depth)
        d_windows = weights[n, y].swapaxes(-1, -2) @ phases
        for tap, (i, j) in enumerate(np.ndindex(k, k)):
            under = padded[n, y + i, j : j + width].reshape(width, groups, depth, 1)
            d_weights[n, y, ..., tap] = (phases @ under)[..., 0]
            d_padded[n, y + i, j : j + width] += d_windows[:, :, tap].reshape(width, channels)
    if from_logits:
        mean = (weights * d_weights).sum(axis=-1, keepdims=True)
        d_masks = (weights * (d_weights - mean)).swapaxes(-1, -2)
    else:
        d_masks = d_weights.reshape(batch, height, width, groups, s, s, k * k)
        d_masks = d_masks.transpose(0, 1, 4, 2, 5, 3, 6)
    d_features = d_padded[:, k // 2 : k // 2 + height, k // 2 : k // 2 + width]
    return {"features": d_features, "masks": d_masks.reshape(masks.shape)}


carafe_nhwc_grad_python = reference_of(forward.carafe_nhwc_python, _channels_last)
carafe_nchw_grad_python = reference_of(
    forward.carafe_nchw_python, channels_first(_channels_last, "features", "masks")
)
