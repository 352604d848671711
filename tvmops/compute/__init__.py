"""The operators as tensor expressions, with no target in sight."""

from tvmops.compute.deformable_conv2d import deformable_conv2d_nchw, deformable_conv2d_nhwc

__all__ = ["deformable_conv2d_nchw", "deformable_conv2d_nhwc"]
