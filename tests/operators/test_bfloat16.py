"""Deformable convolution with the CPU's dot instructions."""

import numpy as np
import pytest
import torch
import torchvision
import tvm
from harness import check, schedule, target_of
from tvm.target import Target

import tvmops
import tvmops.torch as ours
from tvmops.schedule.llvm._chip import cpu_of
from tvmops.testing._examples import EXAMPLES

HERE = cpu_of(target_of("llvm"))
OPS = ["deformable_conv2d_nchw", "deformable_conv2d_nhwc", "deformable_conv2d_nchw_grad"]


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS[1:])
@pytest.mark.parametrize(
    ("cpu", "expected"),
    [("sapphirerapids", {"tdpbf16ps"}), ("znver4", {"vdpbf16ps"}), ("cooperlake", set())],
)
def test_the_default_takes_the_instruction_that_is_faster(op, cpu, expected):
    target = Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": cpu})
    call = EXAMPLES[op].call(channels=32, size=6, dtype="bfloat16")
    assembly = tvm.tirx.build(schedule(call, target), target).inspect_source("asm")
    assert {"tdpbf16ps", "vdpbf16ps"} & set(assembly.split()) == expected
    assert "call\ttvmops_dot" not in assembly.replace("callq", "call")


@pytest.mark.slow
@pytest.mark.skipif(not HERE.bfloat16_dot, reason="this CPU has no dot instructions")
@pytest.mark.parametrize("way", sorted({1, *HERE.fast_pairs}))
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("sizes", [{"size": (7, 5)}, {"size": 15, "batch": 2, "offset_groups": 4}])
def test_each_way_matches_the_reference(op, way, sizes):
    check("llvm", EXAMPLES[op].call(channels=64, dtype="bfloat16", **sizes), {"bfloat16_dot": way})


def test_our_module_under_autocast_keeps_its_coordinates_precise():
    torch.manual_seed(0)
    layer, x = ours.DeformConv2d(32, 32, 1), torch.randn(1, 32, 3, 300, requires_grad=True)
    offset, mask = torch.zeros(1, 2, 3, 300), torch.rand(1, 1, 3, 300)
    offset[:, 1] = 200.4  # which bfloat16 would round to a whole pixel
    mask[0, 0, 0, 0] = np.int32(2**31 - 1).view("float32").item()  # a GPU's NaN
    with torch.autocast("cpu"), tvmops.record() as calls:
        found = layer(x, offset.requires_grad_(), mask)
    assert [t.dtype for t in calls[0].workload.tensors[:3]] == ["bfloat16", "float32", "bfloat16"]
    expected = torchvision.ops.deform_conv2d(x, offset, layer.weight, layer.bias, mask=mask)
    torch.testing.assert_close(found, expected, rtol=0, atol=0.03, equal_nan=True)
    grads = (torch.autograd.grad(y[:, :, 1:].sum(), offset)[0][:, :, 1:] for y in (found, expected))
    torch.testing.assert_close(*grads, rtol=0.02, atol=0.1)
