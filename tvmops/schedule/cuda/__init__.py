"""GPU schedules."""

from tvmops.compute import deformable_conv2d as _deformable
from tvmops.schedule._template import Schedule as _Schedule
from tvmops.schedule.cuda import deformable_conv2d

schedule_deformable_conv2d_nchw = _Schedule(_deformable.NCHW, deformable_conv2d.TEMPLATE)
schedule_deformable_conv2d_nhwc = _Schedule(_deformable.NHWC, deformable_conv2d.TEMPLATE)

__all__ = ["schedule_deformable_conv2d_nchw", "schedule_deformable_conv2d_nhwc"]
