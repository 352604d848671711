"""What a function from `tvm.build` checks before it runs, and how it fails."""

import numpy as np
import pytest
import torch
import torchvision
import tvm
from harness import execute, inputs_for, python, schedule, target_of, unwritten
from tvm import te

import tvmops
from tvmops.testing._examples import EXAMPLES


def built(op, **sizes):
    call, target = EXAMPLES[op].call(**sizes), target_of("llvm")
    return tvm.compile(schedule(call, target), target=target), inputs_for(call)


@pytest.mark.parametrize("shift", [0, 1, 255])
def test_an_output_may_not_overlap_an_input(shift):
    function, (x, weight) = built("depthwise_conv2d_nchw", channels=4, size=8)
    memory = np.zeros(2 * x.size, "float32")
    x, out, beside = (memory[i : i + x.size].reshape(x.shape) for i in (0, shift, x.size))
    with pytest.raises(ValueError, match=r"depthwise_conv2d_nchw: expected memory of its own"):
        function(x, weight, out)
    function(x, weight, beside)


def test_leaky_relu_and_running_statistics_may_be_updated_in_place():
    function, _ = built("leaky_relu", size=4)
    x = np.array([-100, 1, 2, 3, 4], "float32")
    function(x[:4], x[:4])
    assert x[0] > -100 and x[1:].tolist() == [1, 2, 3, 4]
    with pytest.raises(ValueError, match="memory of its own"):
        function(x[:4], x[1:])

    function, inputs = built("sparse_batch_norm", channels=4, size=9)
    values, running = inputs[0], inputs[3:]
    function(*inputs, unwritten(values.shape), *(apart := [unwritten(4), unwritten(4)]))
    function(*inputs, unwritten(values.shape), *running)
    np.testing.assert_array_equal(running, apart)
    with pytest.raises(ValueError, match="memory of its own"):
        function(*inputs, values, *apart)


@pytest.mark.slow
def test_no_memory_is_an_error_in_a_built_function_and_in_an_exported_library(tmp_path):
    printed = python(f"""
        import resource
        import numpy as np, tvm, tvmops, tvmops.export
        from tvmops._jit.build import lower
        from tvmops.export.__main__ import main
        from tvmops.testing._examples import EXAMPLES

        op, path = "deformable_conv2d_nchw", {str(tmp_path / "k.so")!r}
        shape = "channels=64,out_channels=1,size=any,kernel=1,mask=false"
        main([path, "--function", "f", op, shape])
        call = EXAMPLES[op].call(channels=64, out_channels=1, size=9, kernel=1, mask=False)
        target = tvmops.host_target()
        own = tvm.compile(lower(EXAMPLES[op].with_dynamic_shapes(call), target), target=target)

        def arrays(side):
            shapes = [(1, 64, side, side), (1, 2, side, side), (1, 64, 1, 1), (1, 1, side, side)]
            return [np.ones(shape, "float32") for shape in shapes]

        small, large, functions = arrays(40), arrays(900), (own, tvmops.export.load(path)["f"])
        for function in functions:
            function(*small)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**25, resource.RLIM_INFINITY))
        for function in functions:
            try:
                function(*large)
            except MemoryError as error:
                print("refused:", error)
            function(*small)
    """)
    assert printed.count("refused: there is no memory") == 2


def test_with_a_mask_the_default_border_is_torchvisions(kind):
    call = EXAMPLES["deformable_conv2d_nchw"].call(channels=4, size=14)
    x, offset, weight, mask = arrays = inputs_for(call)
    tensors = [te.placeholder(array.shape) for array in arrays]
    compute, scheduled = tvmops.dispatch(target_of(kind), call.op)
    options = (1, 1, 1, 1, 1, "float32")
    out = compute(*tensors[:3], *options, mask=tensors[3])
    found = execute(kind, scheduled([out]), [*arrays, unwritten(x.shape)])[0][-1]
    given = map(torch.from_numpy, (x, offset, weight))
    expected = torchvision.ops.deform_conv2d(*given, padding=1, mask=torch.from_numpy(mask))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    reference = tvmops.testing.deformable_conv2d_nchw_python(
        x, offset, weight, *options[:5], mask=mask
    )
    np.testing.assert_allclose(reference, expected, atol=1e-4)
