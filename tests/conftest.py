import gc
import importlib.util
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from streamgpu.core.errors import DeviceError
from streamgpu.devices.registry import get_device, gpu_count
from streamgpu.kernels import build
from tests import cpu_oracle
from tests.kafka_broker import kafka  # noqa: F401

# Every kernel that the emulated device loads is also assembled to cubins for sm_80 and sm_90.
os.environ.setdefault("STREAMGPU_ASSEMBLE", "1")
# Each of the hundreds of processes that the tests start would have a BLAS thread spin while it imports NumPy.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Compiler processes last for the whole run, since a new one must import Numba and compile the shared functions again.
build.IDLE_SECONDS = 3600
# A shell starts a background job with SIGINT ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

if not importlib.util.find_spec("cloudpickle"):  # On a GPU host, Numba's copy serves.
    sys.modules["cloudpickle"] = importlib.import_module("numba.cloudpickle")

SHARED_DATA = Path(os.environ.get("STREAMGPU_TEST_DATA") or Path(__file__).resolve().parents[2] / "shared" / "data")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

LONG_GROUPS = ["ray", "simulation", "kafka", "gpu check", "s3", "file-kills", "postgres", "browser"]
"""The `xdist_group`s that take longest, in the order that they start. One that began late would run on alone."""


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since many tests wait for a server or a timer."""
    return (os.cpu_count() or 1) + 1


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start the groups with the most tests first.


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    yield
    if left_out := {item for item in items if item.get_closest_marker("not_emulated") and _is_emulated(item)}:
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    # The GPU check chooses its devices, and has cores enough to spread single tests over.
    if hasattr(config, "workerinput") and not os.environ.get("STREAMGPU_TEST_DEVICES"):
        _group_and_order(items)
    gc.freeze()  # Or each full collection would scan every module and test again.


def _is_emulated(item):
    return hasattr(item, "callspec") and item.callspec.params.get("device_name") == "emulated"


def _group_and_order(items):
    """Give each file to one worker, as its tests share kernels and fixtures. Long groups go first, quick files last."""
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.location[0]))

    def rank(item):
        [group] = item.get_closest_marker("xdist_group").args
        return LONG_GROUPS.index(group) if group in LONG_GROUPS else len(LONG_GROUPS) + (item.path not in slow_files)

    items.sort(key=rank)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """Freeze the session's broker after its last test, or it would poll its logs for the rest of the run."""
    broker = item.funcargs.get("kafka")
    yield
    if broker and nextitem and item is [each for each in item.session.items if "kafka" in each.fixturenames][-1]:
        broker.freeze()


def _unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def _devices():
    """`make gpu-check` sets STREAMGPU_TEST_DEVICES=cuda. Otherwise a GPU is tested where there is one."""
    names = os.environ.get("STREAMGPU_TEST_DEVICES") or "cpu,emulated" + (",cuda" if gpu_count() else "")
    marks = {name: [pytest.mark.device, *([] if name == "cpu" else [pytest.mark.slow])] for name in names.split(",")}
    return [pytest.param(name, marks=each) for name, each in marks.items()]


@pytest.fixture(params=_devices())
def device_name(request):
    """Each device under test."""
    try:
        get_device(request.param)
    except DeviceError as error:
        if request.param != "emulated":
            raise
        _unavailable(str(error))
    return request.param


@pytest.fixture
def stream(device_name):
    return get_device(device_name).stream()


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        _unavailable("the public data sets are not in ../shared/data")
    return SHARED_DATA


@pytest.fixture
def duck(request):
    """DuckDB, the oracle. `cpu_oracle` says what a device test does without it."""
    if (duckdb := cpu_oracle.library("duckdb", request)) is None:
        yield cpu_oracle.NoDuckDB()
        return
    with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as connection:
        connection.execute("SET TimeZone = 'UTC'")
        yield connection
