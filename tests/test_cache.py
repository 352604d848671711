"""Kernels are compiled once, kept on disk, and rebuilt when what is there is no good."""

import collections

import numpy as np
import pytest
from harness import inputs_for, python, reference

from tvmops import ops
from tvmops.ops import _call, _kernels
from tvmops.testing._arrays import assert_close
from tvmops.testing.deformable_conv2d import workload


@pytest.fixture
def restart(monkeypatch, tmp_path):
    """Starts on a cold cache. Each call forgets what is in memory, and returns a list of builds."""
    monkeypatch.setenv("TVMOPS_CACHE_DIR", str(tmp_path / "cache"))
    build = _kernels.build

    def restart():
        builds = []
        monkeypatch.setattr(_call, "_plans", {})
        monkeypatch.setattr(_kernels, "_loaded", {})
        monkeypatch.setattr(_kernels, "_sized", collections.Counter())
        monkeypatch.setattr(_kernels, "build", lambda *a, **k: builds.append(a) or build(*a, **k))
        return builds

    return restart


def convolve(size=4, packed=False):
    call = workload("NCHW", channels=2, size=size, mask=False)
    x, offset, weight = inputs = inputs_for(call)
    result = ops.deform_conv2d(x, offset, ops.pack_weight(weight) if packed else weight, padding=1)
    assert_close(result, reference(call, inputs))


@pytest.mark.parametrize("packed", [False, True])
def test_a_kernel_is_built_once(restart, packed):
    builds = restart()
    convolve(packed=packed)
    convolve(packed=packed)
    assert len(builds) == 1
    builds = restart()
    convolve(packed=packed)
    assert builds == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: b"",
        lambda entry: entry[: len(entry) // 2],
        lambda entry: entry[:2000] + bytes([entry[2000] ^ 1]) + entry[2001:],
    ],
    ids=["empty", "cut short", "one bit"],
)
def test_a_damaged_entry_is_rebuilt(restart, tmp_path, damage):
    restart()
    convolve()
    (entry,) = (tmp_path / "cache").glob("*.kernel")
    entry.write_bytes(damage(entry.read_bytes()))
    for expected_builds in (1, 0):
        builds = restart()
        convolve()
        assert len(builds) == expected_builds


def test_a_cache_that_cannot_be_written_only_warns(restart, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    restart()
    with pytest.warns(UserWarning, match="cannot keep kernels in .*TVMOPS_CACHE_DIR"):
        convolve()


def test_a_hundred_image_sizes_take_three_builds_and_then_none(restart):
    sizes = [(3 + i // 10, 3 + i % 10) for i in range(100)]
    for expected_builds in (3, 0):
        builds = restart()
        for index in np.random.default_rng(expected_builds).permutation(100):
            convolve(sizes[index], packed=True)
        assert len(builds) == expected_builds


def test_a_new_row_count_builds_nothing(restart):
    builds = restart()
    for rows in (100, 101, 0, 102):
        ops.sparse_batch_norm(np.ones((rows, 2), "float32"), None, None, None, None, training=True)
    assert len(builds) == 1


def test_needs_neither_torch_nor_a_toolchain(tmp_path):
    code = """
        import numpy as np
        from tvmops import ops
        x = np.ones((1, 2, 1, 1), "float32")
        print(ops.deform_conv2d(x, 0 * x, 3 * x).item())
    """
    stamps = []
    for _ in range(2):
        assert python(code, PATH="", CXX="absent", TVMOPS_CACHE_DIR=tmp_path) == "6.0"
        stamps.append([entry.stat().st_mtime_ns for entry in tmp_path.glob("*.kernel")])
    assert len(stamps[0]) == 1
    assert stamps[0] == stamps[1]
