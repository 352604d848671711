"""NumPy references. They take the computes' arguments and share no code with them."""

from tvmops.testing.deformable_conv2d import (
    deformable_conv2d_nchw_python,
    deformable_conv2d_nhwc_python,
)

__all__ = ["deformable_conv2d_nchw_python", "deformable_conv2d_nhwc_python"]
