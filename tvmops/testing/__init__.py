"""NumPy references, which share no code with the computes, and a CPU runner for CUDA code."""

from tvmops.testing._cuda.runner import CudaRunner, CudaRunnerError
from tvmops.testing.deformable_conv2d import (
    deformable_conv2d_nchw_python,
    deformable_conv2d_nhwc_python,
)

__all__ = [
    "CudaRunner",
    "CudaRunnerError",
    "deformable_conv2d_nchw_python",
    "deformable_conv2d_nhwc_python",
]
