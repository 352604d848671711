"""Measuring on the devices behind a TVM RPC tracker. All of this runs in worker processes."""

from __future__ import annotations

import io
import itertools
import tarfile
import time
from dataclasses import dataclass
from typing import Any

from tvm import rpc

from tvmops import _gpu as gpu
from tvmops._build import Binary
from tvmops._target import llvm_target_of
from tvmops.tune import _trial as trial


@dataclass(frozen=True)
class Tracker:
    host: str
    port: int
    key: str
    kind: str
    patience: float
    """How long to wait for a device."""

    def session(self) -> rpc.RPCSession:
        """The tracker would keep us waiting for ever, so ask only once a device is free."""
        deadline = time.monotonic() + self.patience
        while True:
            tracker = rpc.connect_tracker(self.host, self.port)
            if tracker.summary()["queue_info"].get(self.key, {}).get("free"):
                return tracker.request(self.key)
            tracker.close()
            if time.monotonic() > deadline:
                raise RuntimeError(
                    f"no device with the key {self.key!r} came free in {self.patience:g} s"
                )
            time.sleep(0.5)

    def target(self) -> str:
        """Asks a device what it is."""
        session = self.session()
        if self.kind == "cuda":
            if not session.cuda().exist:
                raise RuntimeError(f"the device with the key {self.key!r} has no GPU")
            return str(gpu.device_target(session.cuda()))
        try:
            triple, cpu, cores = (
                session.get_function(name)()
                for name in (
                    "target.llvm_get_system_triple",
                    "target.llvm_get_system_cpu",
                    "runtime.NumThreads",
                )
            )
        except AttributeError:
            raise RuntimeError(
                "the device has only TVM's runtime and cannot name its CPU: describe it with "
                """--target '{"kind": "llvm", "mtriple": ..., "mcpu": ..., "num-cores": ...}'"""
            ) from None
        return str(llvm_target_of(str(triple), str(cpu), cores))

    def open(self, sample: trial.Sample) -> None:
        trial.use(_RemoteBench(self.session(), self.kind, sample))


class _RemoteBench(trial.DeviceBench):
    def __init__(self, session: rpc.RPCSession, kind: str, sample: trial.Sample) -> None:
        super().__init__(session.cuda() if kind == "cuda" else session.cpu(), sample)
        self._session, self._numbers = session, itertools.count()

    def load(self, binary: Binary) -> Any:
        """The server links the objects. Under an old name it would reload the old code."""
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w:gz") as tar:
            for i, code in enumerate(binary.objects):
                member = tarfile.TarInfo(f"{i}.o")
                member.size = len(code)
                tar.addfile(member, io.BytesIO(code))
        name = f"candidate{next(self._numbers)}.tar"
        self._session.upload(bytearray(archive.getvalue()), name)
        return self._session.load_module(name)
