"""The CPU schedules' paths that only large tensors or many cores would take."""

import math

import numpy as np
import pytest
from harness import check, inputs_for, run_all

from tvmops._jit.build import lower
from tvmops._jit.plan import Plan
from tvmops._tools.suites import SUITES
from tvmops.schedule.llvm._chip import host_target_for
from tvmops.schedule.llvm._nests import images
from tvmops.schedule.llvm._nests.nest import CpuNest
from tvmops.schedule.llvm._sizes import deformable_grad
from tvmops.testing._arrays import assert_close
from tvmops.testing._examples import EXAMPLES


@pytest.mark.parametrize(
    ("op", "sizes", "config"),
    [
        ("depthwise_conv2d_nhwc", {"channels": 20, "size": (9, 31), "stride": 2}, {}),
        ("depthwise_conv3d_ndhwc", {"channels": 19, "size": (3, 10, 9)}, {"tile_height": 4}),
        ("carafe_nhwc", {"channels": 24, "size": (5, 9)}, {}),
        ("carafe_nchw", {"channels": 29, "size": (9, 37)}, {"strategy": "rows", "tile_vectors": 2}),
        (
            "carafe_nchw",
            {"channels": 22, "size": (3, 17), "scale": 3, "groups": 2, "from_logits": True},
            {"strategy": "rows", "tile_blocks": 2},
        ),
        (
            "carafe_nchw",
            {"channels": 43, "size": (2, 19)},
            {"strategy": "rows", "tile_blocks": 2, "block_channels": 4, "channel_splits": 4},
        ),
    ],
)
def test_with_prefetching(op, sizes, config, monkeypatch):
    monkeypatch.setattr(images, "CACHED_BYTES", 0)
    check("llvm", EXAMPLES[op].call(batch=2, **sizes), config)


@pytest.mark.parametrize(
    "sizes",
    [{"batch": 1, "offset_groups": 2}, {"batch": 3, "stride": 2}, {"batch": 1, "groups": 12}],
)
def test_a_deformable_gradient_in_parts_of_an_image(sizes):
    operator = EXAMPLES["deformable_conv2d_nhwc_grad"]
    call = operator.call(channels=12, out_channels=12, size=(41, 9), **sizes)
    inputs = inputs_for(call)
    for value, place in ((30, (0, 2, 3, 0)), (-1e30, (0, 9, 1, 2)), (np.nan, (0, 19, 2, 4))):
        inputs[2][place] = value
    found = run_all("llvm", call, inputs, {"batch_splits": 8, "tile_pixels": 16})
    for ours, right in zip(found, operator.expected(call, inputs), strict=True):
        assert_close(ours, right)


@pytest.mark.parametrize("room", [0, 3])
def test_an_image_has_only_the_parts_that_there_is_room_for(room, monkeypatch):
    monkeypatch.setattr(deformable_grad, "_MOST_PARTIALS", room * 16 * (41 * 9 + 1))
    call = EXAMPLES["deformable_conv2d_nhwc_grad"].call(channels=16, size=(41, 9))
    check("llvm", call, {"batch_splits": 8, "tile_pixels": 16})


@pytest.mark.parametrize("specialize", ["always", "never"])
def test_a_large_images_gradient_on_64_cores_takes_bounded_memory(specialize):
    call = EXAMPLES["deformable_conv2d_nhwc_grad"].call(channels=64, size=(720, 1280))
    plan = Plan(call, [host_target_for(64)], 64, mode=specialize)
    assert plan.checked_launch([spec.shape for spec in call.tensors]).workspace_bytes < 2**32


@pytest.mark.parametrize(
    ("op", "sizes", "config"),
    [
        ("depthwise_conv3d_ndhwc", {"size": (1, 100_001, 1)}, {"copy_input": 0, "tile_height": 4}),
        (
            "carafe_nchw",
            {"size": (1, 800_001), "scale": 1, "kernel": 1},
            {"strategy": "rows", "tile_vectors": 1},
        ),
    ],
)
def test_a_side_whose_square_overflows_is_cut_evenly(op, sizes, config):
    check("llvm", EXAMPLES[op].call(channels=8, **sizes), config)


@pytest.mark.parametrize(
    ("name", "row", "stage"),
    [
        ("deformable", 6, -1),
        ("deformable_training", 9, 0),
        ("carafe", 4, -1),
        ("carafe_training", 4, -1),
        ("depthwise1d", 3, -1),
        ("depthwise3d", 2, -1),
        ("attention", 1, -1),
    ],
)
def test_64_threads_share_one_image(name, row, stage, monkeypatch):
    counts, share, suite = [], CpuNest.jobs, SUITES[name]

    def counting(nest, *extents):
        if extents[0] is not nest.threads:
            counts.append(math.prod(extents))
        return share(nest, *extents)

    monkeypatch.setattr(CpuNest, "jobs", counting)
    for op in {suite.channels_last, suite.channels_first}:
        counts.clear()
        lower(EXAMPLES[op].call(**suite.rows[row].sizes), host_target_for(64), {})
        jobs = int(counts[stage])
        assert jobs / (64 * math.ceil(jobs / 64)) >= 0.75
