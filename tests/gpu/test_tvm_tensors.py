"""`tvmops.ops`, built pairs, exported libraries and Relax on a GPU's streams and devices."""

import contextlib

import card
import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from card import CALL, EXPECTED, INPUTS, deform
from harness import check
from torch import nn

import tvmops.relax
import tvmops.torch
from tvmops import ops
from tvmops._runtime import streams
from tvmops.export import load
from tvmops.export.__main__ import main as export
from tvmops.testing._arrays import assert_close

GPU = tvm.cuda()
X = np.linspace(-4, 4, 24, dtype="float32")
LEAKY = np.where(X > 0, X, X / 2)


def tensors(device=GPU):
    return [tvm.runtime.tensor(array, device) for array in INPUTS]


def shifted(array, by):
    whole = tvm.runtime.tensor(np.append(np.zeros(by // 4, "float32"), array), GPU)
    return whole._create_view(array.shape, relative_byte_offset=by)


@contextlib.contextmanager
def own_stream():
    with tvm_ffi.use_raw_stream(GPU, stream := GPU.create_raw_stream()):
        yield stream
        GPU.sync(stream)


def late(array, by, stream):
    """Right only for work that follows it on `stream`. Its source is returned to keep it alive."""
    source, to = tvm.runtime.tensor(array, GPU), shifted(np.full_like(array, np.nan), by)
    card.delay(stream)
    return streams.copy(source, to), source


@card.stand_in_only
def test_a_missing_ordering_gives_a_wrong_number():
    with own_stream() as stream:
        x, _ = late(X, 0, stream)
        assert np.isnan(x.numpy()).all()
    assert_close(x.numpy(), X)


def test_a_built_pair():
    check("cuda", CALL)


@pytest.mark.parametrize("by", [0, 4, 16])
def test_copies_and_packing_keep_to_tvms_stream(by):
    _, offset, _, mask = tensors()
    deform(ops.deform_conv2d, *tensors())  # compiled now, as that could hide a delay
    with own_stream() as stream:
        weight, _ = late(INPUTS[2], by, stream)
        packed = ops.pack_weight(weight)
        x, _ = late(INPUTS[0], by, stream)
        results = [deform(ops.deform_conv2d, x, offset, w, mask) for w in (weight, packed)]
        (small, _), out = late(X, by, stream), shifted(np.zeros_like(X), by)
        assert ops.leaky_relu(small, 0.5, out=out) is out
    for result in results:
        assert str(result.device) == "cuda:0"
        assert_close(result.numpy(), EXPECTED)
    assert_close(out.numpy(), LEAKY)


@card.stand_in_only
def test_an_aligned_offset_costs_no_copy_and_no_wait():
    x, out = shifted(X, 16), shifted(X, 32)
    ops.leaky_relu(x, 0.5, out=out)
    before = card.driver.stand_in_waits(), card.driver.stand_in_allocations()
    ops.leaky_relu(x, 0.5, out=out)
    assert (card.driver.stand_in_waits(), card.driver.stand_in_allocations()) == before


@card.two_devices
def test_the_current_device_is_left_alone():
    x, offset, weight, mask = tensors(tvm.cuda(1))
    rows = tvm.runtime.empty((0, 4), "float32", tvm.cuda(1))
    GPU.sync()
    packed = ops.pack_weight(weight)
    results = [deform(ops.deform_conv2d, x, offset, w, mask) for w in (weight, packed)]
    nothing = ops.sparse_batch_norm_statistics(rows)
    assert card.current_device() == 0
    assert not nothing.numpy().any()
    for result in results:
        assert str(result.device) == "cuda:1"
        assert_close(result.numpy(), EXPECTED)
    with pytest.raises(ValueError, match="offset: expected a tensor on cuda:0, the device of x"):
        deform(ops.deform_conv2d, tensors()[0], offset, weight, mask)


class Foreign:
    """Another library's tensor, whose stream we cannot see."""

    def __init__(self, tensor):
        self.__dlpack_device__ = tensor.__dlpack_device__
        self.__dlpack__ = tvm_ffi.from_dlpack(tensor).__dlpack__


def test_another_librarys_tensor_is_waited_for():
    ops.leaky_relu(tvm.runtime.tensor(X, GPU), 0.5)
    with torch.cuda.stream(card.side_stream()):
        (x,) = card.late(card.on_gpu([X]))
        given = Foreign(x)
    assert_close(ops.leaky_relu(given, 0.5).numpy(), LEAKY)


def test_an_exported_library_keeps_to_torchs_streams(tmp_path):
    function = ["--function", "deform", CALL.op, "channels=8,size=5x7"]
    export([str(tmp_path / "gpu.so"), *function, "--target", "cuda"])
    run, outs = load(tmp_path / "gpu.so")["deform"], card.on_gpu([EXPECTED * 0] * 3)
    given = card.on_gpu(INPUTS)
    run(*given, outs[0])
    with torch.cuda.stream(card.side_stream()):
        run(*card.late(given), outs[1])
    with torch.cuda.stream(torch.cuda.Stream()):  # with the same scratch memory
        run(*given, outs[2])
        assert_close(outs[2].cpu().numpy(), EXPECTED)
        assert_close(outs[1].cpu().numpy(), EXPECTED)
    with card.torchs_own_kernels_ignored(), torch.cuda.graph(torch.cuda.CUDAGraph()):
        outs[0].copy_(outs[1])
        with pytest.raises(RuntimeError, match="cannot capture an exported library"):
            run(*given, outs[0])
    run(shifted(INPUTS[0], 16), *tensors()[1:], out := shifted(EXPECTED * 0, 16))
    assert_close(out.numpy(), EXPECTED)


def test_a_relax_model_keeps_to_torchs_stream():
    model = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.Sigmoid()).eval()
    x = torch.rand(1, 4, 6, 5)
    compiled = tvmops.relax.compile(
        tvmops.relax.from_exported_program(torch.export.export(model, (x,))), "cuda"
    )
    expected = model(x).detach().numpy()
    assert_close(compiled(x.numpy()).numpy(), expected, 1e-4)
    with torch.cuda.stream(card.side_stream()):
        assert_close(compiled(*card.late([x.cuda()])).numpy(), expected, 1e-4)
    with own_stream() as stream:
        assert_close(compiled(late(x.numpy(), 4, stream)[0]).numpy(), expected, 1e-4)
        assert_close(compiled(x.numpy()).numpy(), expected, 1e-4)
