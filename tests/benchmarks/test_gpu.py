"""Keeps `make gpu-check`'s benchmark from rotting. No test here looks at a time."""

import pytest

from benchmarks.suite.bench import Bench
from benchmarks.suite.gpu import gpu
from benchmarks.suite.gpu_limits import Demand, Peaks


def test_the_limit_is_set_by_what_runs_out_first():
    peaks = Peaks(bus_bytes=8, memory_bytes=64, operations=1024)
    assert peaks.limit(Demand(2, 4)) == ("the bus", 4)
    assert peaks.limit(Demand(2, 32)) == ("device memory", 2)
    assert peaks.limit(Demand(2, 32, 1024)) == ("arithmetic", 1)


@pytest.mark.slow
def test_it_runs_on_the_emulated_device_and_says_so(tmp_path):
    figures = list(gpu(Bench(tmp_path, tmp_path, [], [], scale=1e-4, fixed_rounds=1, device="emulated")))
    assert all("EMULATED" in figure.work for figure in figures)
    assert [sum(figure.beside.startswith(start) for figure in figures) for start in ("Its limit", "All ")] == [2, 2]
    # Four columns of 8 bytes go up once. With a bolt on the host they also come down and go up three times more.
    (resident,), (returning,) = figures[-1].ours, figures[-1].theirs
    assert 32 <= resident < 40 and returning >= 7 * 32
