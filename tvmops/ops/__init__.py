"""The operators on NumPy arrays or any DLPack tensor. Kernels compile on first use."""

from tvmops.ops._batch_norm import sparse_batch_norm, sparse_batch_norm_statistics
from tvmops.ops._carafe import carafe
from tvmops.ops._deformable import deform_conv2d
from tvmops.ops._depthwise import depthwise_conv
from tvmops.ops._leaky_relu import leaky_relu
from tvmops.ops._packed import PackedWeight, pack_weight

__all__ = [
    "PackedWeight",
    "carafe",
    "deform_conv2d",
    "depthwise_conv",
    "leaky_relu",
    "pack_weight",
    "sparse_batch_norm",
    "sparse_batch_norm_statistics",
]
