"""Scratch memory is the caller's, and scalars and the thread count are run-time arguments."""

import json
import math

import numpy as np
import pytest
import tvm
from harness import python, sample_for, target_of

from tvmops._jit import build
from tvmops._tools.suites import SUITES
from tvmops.testing._examples import EXAMPLES


@pytest.mark.slow
@pytest.mark.parametrize("op", EXAMPLES)
def test_a_kernel_keeps_to_the_workspace_that_it_states(op):
    """Whatever the thread count, and with no memory from TVM."""
    example = EXAMPLES[op]
    call = example.call(**next(iter(example.awkward.values())))
    general, scalars = example.with_run_time_scalars(call)
    binary = build.build(general, target_of("llvm"), with_workspace=True)
    assert b"TVMBackendAllocWorkspace" not in binary.objects[0]
    module, sample = binary.load(), sample_for(call)
    for threads in (1, 5):
        size = module["workspace"](threads)
        memory = tvm.runtime.tensor(np.full(size + 4096, 255, "uint8"))  # NaN in every type
        outs = sample.unwritten()
        module["main"](*sample.inputs, *outs, memory._create_view((size,)), threads, *scalars)
        sample.check(outs)
        assert (memory.numpy()[size:] == 255).all()
    if size:
        with pytest.raises(ValueError, match="workspace: expected the size"):
            module["main"](*sample.inputs, *outs, memory._create_view((size - 1,)), 5, *scalars)


@pytest.mark.slow
@pytest.mark.parametrize("suite", ["attention", "dcnv3", "dcnv4"])
def test_a_gathers_planes_do_not_multiply_with_the_threads(suite):
    """Threads copy a head only while each still reads its pixels often."""
    call = EXAMPLES[SUITES[suite].channels_last].call(**SUITES[suite].rows[0].sizes)
    workspace = build.build(call, target_of("llvm"), with_workspace=True).load()["workspace"]
    values = 4 * math.prod(call.tensors[0].shape)
    for threads in range(1, 513):
        assert workspace(threads) <= 6 * values + threads * 2**19


@pytest.mark.slow
def test_running_out_of_scratch_memory_is_an_exception():
    printed = python(
        """
        import json, resource, numpy as np
        from tvmops import ops

        def deform(side):
            x, out = np.zeros((1, 32, side, side), "f"), (side + 7) // 8
            given = (x, np.zeros((1, 2, out, out), "f"), np.ones((8, 32, 1, 1), "f"))
            grad = np.ones((1, 8, out, out), "f")
            return {
                "forward": lambda: ops.deform_conv2d(*given, stride=8),
                "gradient": lambda: ops.deform_conv2d_grad(grad, *given, stride=8, wrt="weight"),
            }

        for call in deform(9).values():
            call()
        calls, found = deform(1500), {}
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 60 * 2**20, -1))
        for name, call in calls.items():
            try:
                call()
            except MemoryError:
                found[name] = "refused"
        print(json.dumps(found), deform(9)["forward"]().shape)
        """,
        TVMOPS_SPECIALIZE="never",
    )
    assert printed == json.dumps({"forward": "refused", "gradient": "refused"}) + " (1, 8, 2, 2)"
