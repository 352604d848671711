"""The GPU's tiled kernels on shapes and knobs that the small awkward ones do not reach."""

import dataclasses

import numpy as np
import pytest
from harness import check, execute, run_all, sample_for, schedule, target_of

from tvmops._backends import BACKENDS
from tvmops._jit.build import lower
from tvmops.testing._examples import EXAMPLES

pytestmark = pytest.mark.slow
TILE = ("row_warps", "column_warps", "warp_rows", "warp_columns", "depth")


def on_tensor_cores(*tile, **more):
    return {"strategy": "tensor cores", **dict(zip(TILE, tile, strict=False)), **more}


# Sizes, then the tile.
MATRICES = {
    "nothing divides": (
        "nhwc",
        {"channels": 24, "out_channels": 40, "size": (5, 7), "bias": True, "dtype": "float16"},
        (),
    ),
    "groups across offset groups": (
        "nchw",
        {"channels": 48, "groups": 2, "offset_groups": 3, "size": 5, "batch": 2, "stride": 2}
        | {"dtype": "bfloat16", "mask": False},
        (2, 1, 1, 2, 16),
    ),
    "corners kept for steps, over 48 KB": (
        "nhwc",
        {"channels": 128, "out_channels": 16, "size": 4, "kernel": 2, "dtype": "float16"},
        (1, 4, 4, 2, 64),
    ),
}


@pytest.mark.parametrize("case", MATRICES)
@pytest.mark.parametrize("suffix", ["", "_grad"])
def test_tensor_cores(case, suffix):
    layout, sizes, tile = MATRICES[case]
    splits = {"splits": 1 + 2 * bool(tile)} if not suffix else {}
    call = EXAMPLES[f"deformable_conv2d_{layout}{suffix}"].call(**sizes)
    check("cuda", call, on_tensor_cores(*tile, **splits))


@pytest.mark.parametrize("op", ["deformable_conv2d_nchw", "deformable_conv2d_nhwc_grad"])
def test_tensor_cores_with_dynamic_shapes_and_an_infinity(op):
    calls = [EXAMPLES[op].call(channels=16, size=side, dtype="float16") for side in (9, 1)]
    if "grad" not in op:
        calls = [dataclasses.replace(call, negative_slope=0.2) for call in calls]
    module, samples = lower(EXAMPLES[op].with_dynamic_shapes(calls[0]), target_of("cuda")), []
    assert "tvm_mma_sync" in module.script()
    for call in calls:
        samples.append(sample_for(call))
    data, offset = samples[1].inputs["grad" in op :][:2]
    data[:], offset[:] = np.inf, 5  # every sample is off the map
    for expected in samples[1].expected:
        expected[:] = 0
    results = execute("cuda", module, *([*s.inputs, *s.unwritten()] for s in samples))
    for sample, arrays in zip(samples, results, strict=True):
        sample.check(arrays[len(sample.inputs) :])


@pytest.mark.parametrize(("layout", "dtype"), [("nhwc", "float32"), ("nchw", "float16")])
def test_the_repeatable_input_gradient(layout, dtype):
    """With no atomics in it, the runner wants the same bits from both orders of threads."""
    sizes = {"channels": 16, "offset_groups": 2, "size": (13, 11), "batch": 2, "dtype": dtype}
    call = EXAMPLES[f"deformable_conv2d_{layout}_grad"].call(**sizes)
    call = dataclasses.replace(call, kwargs=call.kwargs | {"deterministic": True, "wrt": "data"})
    target, sample = target_of("cuda"), sample_for(call)
    assert (
        "atomic"
        not in BACKENDS["cuda"].generate(schedule(call, target), target).imports[0].inspect_source()
    )
    sample.check(run_all("cuda", call, sample.inputs))


# Sizes, then knobs.
TILES = {
    "deformable_conv2d_nhwc": ({"channels": 16, "size": 5, "bias": True}, {"splits": 3}),
    "depthwise_conv2d_nhwc_grad": (
        {"channels": 16, "size": 9, "kernel": 11, "bias": True, "dtype": "bfloat16"},
        {"run": 4, "vector": 8},
    ),
    "depthwise_conv2d_nhwc": (
        {"channels": 16, "size": 9, "dtype": "float16"},
        {"run": 4, "vector": 8},
    ),
    "depthwise_conv2d_nchw_grad": (
        {"channels": 3, "size": 45, "stride": 2, "padding": "same", "multiplier": 2},
        {"run": 3},
    ),
    "depthwise_conv3d_ndhwc_grad": ({"channels": 4, "size": 7, "dilation": 2}, {"run": 2}),
    "carafe_nhwc_grad": (
        {"channels": 48, "size": (3, 7), "groups": 2, "dtype": "float16"},
        {"run": 4, "team": 2},
    ),
    "carafe_nchw_grad": (
        {"channels": 12, "size": (5, 3), "kernel": 9, "from_logits": True},
        {"run": 2, "team": 32},
    ),
    "sparse_batch_norm": ({"channels": 72, "size": 700, "dtype": "float16"}, {"fan_in": 32}),
}


@pytest.mark.parametrize("op", TILES)
def test_splits_runs_teams_and_wide_vectors(op):
    sizes, config = TILES[op]
    check("cuda", EXAMPLES[op].call(**sizes), config)
