import importlib.util
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from streamgpu.core.errors import DeviceError
from streamgpu.devices.registry import get_device, gpu_count
from tests.kafka_broker import kafka  # noqa: F401

# Every kernel that the emulated device loads is also assembled to cubins for sm_80 and sm_90.
os.environ.setdefault("STREAMGPU_ASSEMBLE", "1")

if not importlib.util.find_spec("cloudpickle"):  # On a GPU host, Numba's copy serves.
    sys.modules["cloudpickle"] = importlib.import_module("numba.cloudpickle")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def _unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


class _ModuleOnGpuHost(pytest.Module):
    """A GPU host has few packages. A file that needs another is skipped, and the summary names the package."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            missing = error.__cause__.name if isinstance(error.__cause__, ModuleNotFoundError) else None
            if not missing or importlib.util.find_spec(missing.partition(".")[0]):
                raise
            pytest.skip(f"{self.nodeid} needs {missing}, which is not installed", allow_module_level=True)


def pytest_pycollect_makemodule(module_path, parent):
    if os.environ.get("STREAMGPU_TEST_DEVICES") and os.environ.get("CI") != "true":
        return _ModuleOnGpuHost.from_parent(parent, path=module_path)
    return None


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
def lane(device_name):
    return get_device(device_name).lane()


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        _unavailable("the public data sets are not in ../shared/data")
    return SHARED_DATA


@pytest.fixture
def duck():
    """DuckDB, the oracle."""
    duckdb = pytest.importorskip("duckdb")
    with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as connection:
        connection.execute("SET TimeZone = 'UTC'")
        yield connection
