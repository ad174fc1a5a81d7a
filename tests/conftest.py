import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def _device_names():
    """`make gpu-check` sets STREAMGPU_TEST_DEVICES=cuda. A device that is named there must work."""
    return os.environ.get("STREAMGPU_TEST_DEVICES", "cpu,emulated").split(",")


def pytest_generate_tests(metafunc):
    if "device_name" in metafunc.fixturenames:
        slow = {"emulated": [pytest.mark.slow]}
        names = [pytest.param(name, marks=slow.get(name, [])) for name in _device_names()]
        metafunc.parametrize("device_name", names)


@pytest.fixture
def lane(device_name):
    """A lane on each device under test. Tests of whole topologies take `device_name` instead."""
    from streamgpu.devices.registry import get_device

    return get_device(device_name).lane()


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        reason = "the public data sets are not in ../shared/data"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return SHARED_DATA
