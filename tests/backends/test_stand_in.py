"""The host's side of CUDA where there is no GPU: the tests in gpu/, on the stand-in driver."""

import os
import subprocess
import sys

import pytest
from harness import ROOT

from tvmops._core import records
from tvmops.schedule.cuda._chip import has_gpu
from tvmops.testing._cuda import stand_in


@pytest.mark.slow
@pytest.mark.skipif(has_gpu(), reason="they run on the GPU itself")
def test_the_gpu_tests(tmp_path):
    """All but the sweep over types, which `scripts/gpu-check --stand-in tests` adds."""
    (folder := tmp_path / "a földer").mkdir()
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_XDIST")}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=stderr"]
    done = subprocess.run(
        [*command, "--basetemp", tmp_path / "tests", "tests/gpu", "-k", "not test_every_"],
        env=environment | stand_in.build(folder),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout


def test_no_shipped_record_is_the_stand_ins():
    targets = {r.target for log in records.shipped_logs() for r in records.read_log(log)}
    assert targets
    assert not any(records.STAND_IN in target for target in targets)
