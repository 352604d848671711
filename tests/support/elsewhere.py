"""Other machines, as the tuner meets them: behind a tracker, and with only a bundle."""

import os
import subprocess
import sys
import tarfile

import psutil
from harness import ROOT, python_command

from tvmops.tune.__main__ import main

OP = "deformable_conv2d_nhwc"
TINY = ["--op", OP, "--shape", "channels=8,size=6x7"]


class Cluster:
    """A real tracker and servers on the loopback address."""

    def __init__(self):
        self.processes = []
        self.port = int(
            self._start("tracker", "tracker.Tracker('127.0.0.1', 9300, 9900, silent=True)")
        )
        self.arguments = ["--rpc-tracker", f"127.0.0.1:{self.port}", "--rpc-key", "board"]

    def add_server(self, no_fork=False):
        options = f"key='board', tracker_addr=('127.0.0.1', {self.port}), no_fork={no_fork}"
        self._start("server", f"server.Server('127.0.0.1', 9300, 9900, {options})")

    def kill_last(self):
        process = self.processes.pop()
        for each in (*psutil.Process(process.pid).children(recursive=True), process):
            each.kill()
        process.communicate()

    def _start(self, module, making):
        code = f"from tvm.rpc import {module}\nit = {making}\nprint(it.port, flush=True)\ninput()"
        self.processes.append(
            subprocess.Popen(
                python_command(code),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "TVM_NUM_THREADS": "1"},
            )
        )
        return self.processes[-1].stdout.readline()


def run_packed(tmp_path, *arguments, work=TINY):
    """Unpacks and runs it where nothing but PyTorch's own needs can be imported."""
    archive = tmp_path / "check.tar.gz"
    assert main([*work, "--pack", str(archive), *arguments]) == 0
    assert archive.stat().st_size < 64 * 2**20
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path, filter="data")
    folder = tmp_path / "tvmops-check"
    code = f"""if True:
        import atexit, runpy, sys
        absent = "tvm tvm_ffi_orcjit xgboost ml_dtypes platformdirs onnxruntime openvino"
        sys.modules.update(dict.fromkeys(absent.split()))
        sys.path.insert(0, {str(folder)!r})
        import tvm_ffi, tvmops
        print(tvm_ffi.__file__, tvmops.__file__, sep="\\n")
        runpy.run_path({str(folder / "run.py")!r})
    """
    done = subprocess.run(
        [sys.executable, "-c", code, "--out", "results"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert all(line.startswith(str(folder)) for line in done.stdout.splitlines()[:2]), done.stderr
    assert str(ROOT).encode() not in (folder / "manifest.pickle").read_bytes()
    return done
