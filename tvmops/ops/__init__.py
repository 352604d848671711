"""The operators on NumPy arrays or any DLPack tensor. Kernels compile on first use."""

from tvmops.ops._deformable import deform_conv2d
from tvmops.ops._packed import PackedWeight, pack_weight

__all__ = ["PackedWeight", "deform_conv2d", "pack_weight"]
