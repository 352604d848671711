"""The operators as tensor expressions, with no target in sight."""

from tvmops.compute.carafe import carafe_nchw, carafe_nhwc
from tvmops.compute.deformable_conv2d import deformable_conv2d_nchw, deformable_conv2d_nhwc
from tvmops.compute.depthwise_conv import (
    depthwise_conv2d_nchw,
    depthwise_conv2d_nhwc,
    depthwise_conv3d_ncdhw,
    depthwise_conv3d_ndhwc,
)
from tvmops.compute.leaky_relu import leaky_relu
from tvmops.compute.sparse_batch_norm import sparse_batch_norm, sparse_batch_norm_statistics

__all__ = [
    "carafe_nchw",
    "carafe_nhwc",
    "deformable_conv2d_nchw",
    "deformable_conv2d_nhwc",
    "depthwise_conv2d_nchw",
    "depthwise_conv2d_nhwc",
    "depthwise_conv3d_ncdhw",
    "depthwise_conv3d_ndhwc",
    "leaky_relu",
    "sparse_batch_norm",
    "sparse_batch_norm_statistics",
]
