"""GPU schedules."""

from tvmops import compute as _compute
from tvmops.schedule._template import schedule_of as _schedule
from tvmops.schedule.cuda import (
    carafe,
    deformable_conv2d,
    depthwise_conv,
    leaky_relu,
    sparse_batch_norm,
)

schedule_carafe_nchw = _schedule(_compute.carafe_nchw, carafe.TEMPLATE)
schedule_carafe_nhwc = _schedule(_compute.carafe_nhwc, carafe.TEMPLATE)
schedule_deformable_conv2d_nchw = _schedule(
    _compute.deformable_conv2d_nchw, deformable_conv2d.TEMPLATE
)
schedule_deformable_conv2d_nhwc = _schedule(
    _compute.deformable_conv2d_nhwc, deformable_conv2d.TEMPLATE
)
schedule_depthwise_conv2d_nchw = _schedule(_compute.depthwise_conv2d_nchw, depthwise_conv.TEMPLATE)
schedule_depthwise_conv2d_nhwc = _schedule(_compute.depthwise_conv2d_nhwc, depthwise_conv.TEMPLATE)
schedule_depthwise_conv3d_ncdhw = _schedule(
    _compute.depthwise_conv3d_ncdhw, depthwise_conv.TEMPLATE
)
schedule_depthwise_conv3d_ndhwc = _schedule(
    _compute.depthwise_conv3d_ndhwc, depthwise_conv.TEMPLATE
)
schedule_leaky_relu = _schedule(_compute.leaky_relu, leaky_relu.TEMPLATE)
schedule_sparse_batch_norm = _schedule(_compute.sparse_batch_norm, sparse_batch_norm.TEMPLATE)
schedule_sparse_batch_norm_statistics = _schedule(
    _compute.sparse_batch_norm_statistics, sparse_batch_norm.TEMPLATE
)

__all__ = [
    "schedule_carafe_nchw",
    "schedule_carafe_nhwc",
    "schedule_deformable_conv2d_nchw",
    "schedule_deformable_conv2d_nhwc",
    "schedule_depthwise_conv2d_nchw",
    "schedule_depthwise_conv2d_nhwc",
    "schedule_depthwise_conv3d_ncdhw",
    "schedule_depthwise_conv3d_ndhwc",
    "schedule_leaky_relu",
    "schedule_sparse_batch_norm",
    "schedule_sparse_batch_norm_statistics",
]
