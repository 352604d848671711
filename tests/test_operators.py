"""What every operator in the table must do, on every target."""

import dataclasses

import numpy as np
import pytest
from harness import AVX512, NEON, check, execute, sample_for, target_of
from tvm import te

from tvmops import _build
from tvmops._table import OPERATORS

every_operator = pytest.mark.parametrize("op", OPERATORS)
# Deformable convolution has a file of its own for these.
OTHERS = [op for op in OPERATORS if not op.startswith("deformable")]


def first_awkward(op, **changes):
    return OPERATORS[op].workload(**next(iter(OPERATORS[op].awkward.values())) | changes)


@pytest.mark.parametrize(
    ("op", "case"), [(op, case) for op in OTHERS for case in OPERATORS[op].awkward]
)
def test_awkward_shapes(kind, op, case):
    check(kind, OPERATORS[op].workload(**OPERATORS[op].awkward[case]))


@pytest.mark.parametrize("op", OTHERS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_types(kind, op, dtype):
    check(kind, first_awkward(op, dtype=dtype))


@pytest.mark.parametrize("op", OTHERS)
@pytest.mark.parametrize("target", [AVX512, NEON], ids=["avx512", "neon"])
def test_other_chips_tile_sizes_give_the_same_numbers(op, target):
    check("llvm", first_awkward(op), sized_for=target)


@pytest.mark.parametrize("op", OTHERS)
def test_the_unscheduled_compute_is_right(op):
    call = first_awkward(op)
    sample, tensors = sample_for(call), [te.placeholder(t.shape, t.dtype) for t in call.tensors]
    function = te.create_prim_func([*tensors, *OPERATORS[op].outs(call, tensors)])
    sample.check(
        execute("llvm", function, [*sample.inputs, *sample.unwritten()])[0][len(tensors) :]
    )


@every_operator
def test_one_build_serves_every_size_with_leaky_relu_fused(kind, op):
    sizes = next(iter(OPERATORS[op].awkward.values()))
    calls = [
        dataclasses.replace(
            first_awkward(op, size=np.full(np.shape(sizes["size"]), side).tolist()),
            negative_slope=-0.3,
        )
        for side in (9, 1, 2, 17)
    ]
    module = _build.lower(OPERATORS[op].any_size(calls[0]), target_of(kind))
    samples = [sample_for(call) for call in calls]
    results = execute(kind, module, *([*s.inputs, *s.unwritten()] for s in samples))
    for sample, arrays in zip(samples, results, strict=True):
        sample.check(arrays[len(sample.inputs) :])
    assert np.all(samples[0].expected[0] >= 0)
