import collections
import os

import pytest
from hypothesis import HealthCheck, settings

# Threads that spin for work would starve the other test workers.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "0")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="every case of the long sweeps")


def pytest_collection_modifyitems(config, items):
    """A slow test with many cases runs a fixed two in five of them, to keep a run short."""
    if config.getoption("--thorough"):
        return
    sweeps = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("slow"):
            sweeps[item.nodeid.partition("[")[0]].append(item)
    long = (
        sorted(cases, key=lambda item: item.nodeid) for cases in sweeps.values() if len(cases) > 8
    )
    left_out = {item for cases in long for i, item in enumerate(cases) if i % 5 not in (0, 3)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_ignore_collect(collection_path):
    """With no GPU, backends/test_stand_in.py runs these in a process that has the stand-in."""
    if collection_path.name == "gpu":
        from tvmops.schedule.cuda._chip import has_gpu

        return not has_gpu() or None
    return None


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Keeps the tests away from the user's cache and logs, and the peers off the network."""
    root = tmp_path_factory.getbasetemp()
    shared = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root  # by all the workers
    os.environ["TVMOPS_CACHE_DIR"] = str(shared / "cache")
    os.environ["TVMOPS_TUNE_LOGS"] = str(tmp_path_factory.mktemp("logs"))
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(params=["llvm", "cuda"], scope="session")
def kind(request):
    """Each kind of target."""
    return request.param
