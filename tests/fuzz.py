"""A seeded differential fuzzer: `python tests/fuzz.py FIRST_SEED LAST_SEED`.

A seed picks an operator, a target, a type, options and legal knobs, and builds that kernel.
Its cases differ in their values, which may be extreme, and where the sizes are left open, in those.
On a CPU every buffer is misaligned and lies between guard zones. The CUDA runner has its own.
"""

import dataclasses
import random
import sys

if __name__ == "__main__":
    sys.modules["torch"] = None  # TVM would import it

import numpy as np
import tvm
from harness import execute, target_of

from tvmops import _build
from tvmops._table import OPERATORS
from tvmops.compute._gradient import Gradient
from tvmops.ops._arrays import kind_of
from tvmops.testing._arrays import Sample, assert_close

CASES_A_SEED = 6
_GUARD = 256
_WILD_OFFSETS = [np.nan, np.inf, -np.inf, 6e4, -6e4, 2.0**31, -(2.0**31), 1e30, -1, 0, 1]


def _fixed_sizes(op, rng):
    """What is compiled in."""
    pick = rng.choice
    channels = pick([1, 2, 3, 5, 8, 12, 16, 19, 24, 33, 64, 80])
    if op.startswith("leaky"):
        return {"alpha": pick([0.0, 0.1, 1.0, -2.0])}
    if op.startswith("sparse"):
        return {"channels": channels, "training": rng.random() < 0.7}
    if op.startswith("carafe"):
        groups = pick([1, 1, 2, 3])
        options = {"kernel": pick([1, 3, 5, 7]), "scale": pick([1, 2, 2, 3, 4]), "groups": groups}
        return options | {"channels": groups * channels, "from_logits": rng.random() < 0.4}
    rank = 3 if "3d" in op else 2

    def per_axis(values, times=1):
        return tuple(pick(values) for _ in range(rank * times))

    window = {
        "kernel": per_axis([1, 2, 3, 3, 5] + [9, 18] * ("depthwise_conv2d" in op)),
        "stride": per_axis([1, 1, 1, 2, 2, 3, 5]),
        "dilation": per_axis([1, 1, 1, 2, 3]),
        "padding": pick(["SAME", "same", per_axis([0, 1, 2, 7], 2)]),
        "bias": rng.random() < 0.5,
    }
    if op.startswith("depthwise"):
        return window | {"channels": channels, "multiplier": pick([1, 1, 1, 2, 3])}
    groups = pick([d for d in (1, 1, 1, 2, 3, 4, channels) if channels % d == 0])
    return window | {
        "channels": channels,
        "groups": groups,
        "out_channels": groups * pick([1, 2, 5, 8, 17]),
        "offset_groups": pick([d for d in (1, 1, 2, 3, 4, 8, channels) if channels % d == 0]),
        "mask": rng.random() < 0.7,
        "border": pick(["zeros", "topi"]),
    }


def _open_sizes(op, fixed, rng):
    if op.startswith(("leaky", "sparse")):
        return {"size": rng.choice([0, 1, 7, 64, 65, 333, 2100])}
    sides = [rng.choice([1, 2, 3, 5, 8, 9] + [14, 17, 35] * ("3d" not in op)) for _ in "DHW"]
    sides = sides[: 3 if "3d" in op else 2]
    if not isinstance(fixed.get("padding", ""), str):
        reach = ((k - 1) * d for k, d in zip(fixed["kernel"], fixed["dilation"], strict=True))
        sides = [side + extra for side, extra in zip(sides, reach, strict=True)]
    return {"size": tuple(sides), "batch": rng.choice([0, 1, 1, 1, 1, 2, 2, 3])}


def _plant(array, values, rng):
    if array.size:
        with np.errstate(over="ignore"):
            for value in values:
                array.flat[rng.randrange(array.size)] = np.float64(value)


def _guarded(array, shift):
    """A copy between zones of NaN, and a check that those are as they were."""
    memory = np.full(array.size + 2 * _GUARD, np.nan, array.dtype)
    start = _GUARD - shift
    memory[start : start + array.size] = array.ravel()
    inner = memory[start : start + array.size].reshape(array.shape)

    def check():
        zones = np.concatenate([memory[:start], memory[start + array.size :]])
        assert np.isnan(zones.astype(float)).all(), "a guard zone was written"

    return inner, check


def _run_guarded(function, sample, rng):
    arrays, checks = zip(
        *(_guarded(a, rng.randrange(8)) for a in (*sample.inputs, *sample.unwritten())), strict=True
    )
    tensors = [
        kind_of("array", a).readable(a) if a.size else tvm.runtime.empty(a.shape, str(a.dtype))
        for a in arrays
    ]
    function(*tensors)
    for check in checks:
        check()
    for after, before in zip(arrays, sample.inputs, strict=False):
        assert after.tobytes() == before.tobytes(), "an input was written"
    return arrays


def _compare(found, expected, poisoned, lenient):
    """Past an infinity or a NaN, which of the two comes out is left open. So is, for a gradient,
    whether its product with a zero of the padding counts."""
    if poisoned:
        ours, theirs = (np.isfinite(array.astype(float)) for array in (found, expected))
        assert lenient or (ours == theirs).all(), "other elements are finite"
        found, expected = found[ours & theirs], expected[ours & theirs]
    assert_close(found, expected)


def try_seed(seed):
    """Raises an AssertionError that says what was tried."""
    rng = random.Random(seed)
    operator = OPERATORS[rng.choice(sorted(OPERATORS))]
    kind, is_open = "cuda" if rng.random() < 0.15 else "llvm", rng.random() < 0.5
    fixed = _fixed_sizes(operator.name, rng)
    fixed["dtype"] = rng.choice(["float32", "float32", "float64", "float16", "bfloat16"])
    sizes = [_open_sizes(operator.name, fixed, rng) for _ in range(CASES_A_SEED)]
    calls = [operator.workload(**fixed, **(each if is_open else sizes[0])) for each in sizes]
    problem = operator.problem(calls[0])
    if isinstance(problem, Gradient) and rng.random() < 0.4:
        wrt = tuple(rng.sample(list(problem.results), rng.randint(1, len(problem.results))))
        calls = [dataclasses.replace(call, kwargs=call.kwargs | {"wrt": wrt}) for call in calls]
    space = operator.scheduler(target_of(kind)).space(problem)
    config = {knob: rng.choice(values) for knob, values in space.choices.items()}
    if rng.random() < 0.4 or space.conflict(config):
        config = {}

    samples, poisoned = [], [case >= CASES_A_SEED - 2 for case in range(CASES_A_SEED)]
    activations = 2 if "grad" in operator.name else 1
    for case, call in enumerate(calls):
        inputs = operator.inputs(call, np.random.default_rng([seed, case]))
        if operator.name.startswith("deformable") and case % 2:
            _plant(inputs[activations], _WILD_OFFSETS, rng)
        if poisoned[case]:
            _plant(inputs[rng.randrange(activations)], [rng.choice([np.inf, -np.inf, np.nan])], rng)
        with np.errstate(all="ignore"):
            samples.append(Sample(inputs, operator.expected(call, inputs)))

    case = None
    try:
        built = operator.any_size(calls[0]) if is_open else calls[0]
        module = _build.lower(built, target_of(kind), config)
        if kind == "cuda":
            results = execute(kind, module, *([*s.inputs, *s.unwritten()] for s in samples))
        else:
            library = _build.compile_module(module, target_of(kind)).load()
            results = [_run_guarded(library["main"], sample, rng) for sample in samples]
        for case, (sample, arrays) in enumerate(zip(samples, results, strict=True)):
            for found, expected in zip(arrays[len(sample.inputs) :], sample.expected, strict=True):
                _compare(found, expected, poisoned[case], "grad" in operator.name)
    except Exception as error:
        tried = f"seed {seed}, case {case}: {calls[case or 0]} on {kind}, open={is_open}, {config}"
        raise AssertionError(f"{tried}\n{str(error)[:600]}") from error


def main(first, last):
    failures = 0
    for seed in range(first, last + 1):
        try:
            try_seed(seed)
        except AssertionError as error:
            failures += 1
            print(error, end="\n\n", flush=True)
    print(f"{(last - first + 1) * CASES_A_SEED} cases; {failures} seeds failed")
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
