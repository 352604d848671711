"""Every operator and gradient with NEON, under an emulator."""

import platform
import re
import shutil
import subprocess

import numpy as np
import pytest
import tvm
import tvm_ffi
from harness import ROOT, sample_for
from tvm.target import Target
from tvm_ffi import libinfo

from tvmops._backends import CPU
from tvmops._jit.build import lower
from tvmops._jit.link import linker_for
from tvmops._tools.suites import SUITES
from tvmops.export import load
from tvmops.export._write import write_library
from tvmops.testing._examples import EXAMPLES

ARM = Target({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a72", "num-cores": 4})
EMULATOR = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    if not (shutil.which(EMULATOR[0]) and shutil.which("aarch64-linux-gnu-gcc")):
        pytest.skip("needs qemu-user and gcc-aarch64-linux-gnu")
    path, source = tmp_path_factory.mktemp("arm") / "host", ROOT / "tests/support/bare_host.c"
    includes = [f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"]
    subprocess.run(["aarch64-linux-gnu-gcc", *includes, source, "-o", path], check=True)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("op", EXAMPLES)
def test_an_exported_library(op, host, tmp_path):
    call, library = (
        EXAMPLES[op].call(**next(iter(EXAMPLES[op].awkward.values()))),
        tmp_path / "a.so",
    )
    write_library({"f": call}, ARM, library, None)
    if platform.machine() != "aarch64":
        with pytest.raises(RuntimeError, match="another machine: expected an aarch64 CPU"):
            load(library)
    check_under_emulation(call, host, library, "cortex-a72")


def test_bfloat16_dot_instructions(host, tmp_path):
    call = EXAMPLES["deformable_conv2d_nchw"].call(channels=24, size=(7, 9), dtype="bfloat16")
    arm = Target({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-v1"})
    x86 = Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "znver4"})
    for target, instruction in ((x86, "vdpbf16ps"), (arm, "bfdot")):
        module = lower(call, target, {"bfloat16_dot": 1})
        assert CPU.source(module, target, "asm").count(instruction) >= 24
    module = tvm.IRModule({"f": module["main"].with_attr("global_symbol", "f")})
    (tmp_path / "a.so").write_bytes(linker_for(arm, "cc", None).for_tvm(CPU.compile(module, arm)))
    check_under_emulation(call, host, tmp_path / "a.so", "max")


def check_under_emulation(call, host, library, cpu):
    sample, words = sample_for(call), []
    given = enumerate((*sample.inputs, *sample.unwritten()))
    arrays = {library.with_name(f"{i}.bin"): array for i, array in given}
    for path, array in arrays.items():
        array.tofile(path)
        dtype = tvm_ffi.dtype(str(array.dtype))
        words += map(str, (path, dtype.type_code, dtype.bits, array.ndim, *array.shape))
    subprocess.run([*EMULATOR, "-cpu", cpu, host, library, "__tvm_ffi_f", *words], check=True)
    found = [np.fromfile(path, a.dtype).reshape(a.shape) for path, a in arrays.items()]
    sample.check(found[len(sample.inputs) :])


def straight_runs(op, row):
    """The stretches of assembly between labels and branches, the richest in products first."""
    suite = SUITES[op]
    call = EXAMPLES[suite.channels_last].call(**suite.rows[row].sizes)
    text = CPU.source(lower(call, ARM), ARM, "asm")
    runs = re.split(r"(?m)^\.LBB.*|^\t(?:b|b\.\w+|[ct]bn?z)\t.*", text)
    return sorted(runs, key=lambda run: -run.count("\tfmla\t"))


@pytest.mark.parametrize(
    ("suite", "row", "registers"),
    [
        ("deformable", 1, 28),
        ("deformable_training", 1, 28),
        ("carafe", 0, 20),
        ("carafe_training", 0, 17),
        ("depthwise2d", 2, 20),
        ("depthwise2d", 15, 20),
        ("depthwise2d_training", 11, 17),
        ("depthwise3d", 1, 20),
        ("attention", 0, 11),  # eight sums, a weight and two loads
    ],
)
def test_the_hottest_loop_fills_the_registers_and_spills_none(suite, row, registers):
    hottest = straight_runs(suite, row)[0]
    assert len(set(re.findall(r"\b[vqs](\d+)\b", hottest))) >= registers
    assert not re.findall(r"\t(?:ld|st)u?[rp]\t[qs]\d+.*\[(?:sp|x29)", hottest)
