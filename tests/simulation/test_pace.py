"""What runs far ahead in event time is paused, so that a backfill's state stays bounded."""

import pytest

from streamgpu.connectors import MemorySink, MemorySpout
from streamgpu.runtime.source import poller, watermarks
from streamgpu.testing import Harness, connectors
from tests.simulation.scenarios import ROW
from tests.simulation.support import at, counted, windows

KEYS, SECONDS = 200, 1_000
PAIRS = {"partitions": (("in", "slow"), ("in", "fast")), "spouts": (("in", "slow"), ("other", "fast"))}


@pytest.fixture
def slow_polls(monkeypatch):
    """How many more polls of the partition "slow" will give rows, which they do ten seconds' worth at a time."""
    allowed, poll = [0], connectors._Cursor.poll

    def rationed(self, max_bytes):
        if self._name == "slow":
            if not allowed[0] or not self.lag():
                return None
            allowed[0] -= 1
        return poll(self, max_bytes)

    def one_push(self, partition, clock):
        """As a real poll takes a small part of a backlog."""
        batch = partition.poll(1 << 20)
        return None if batch is None else (batch, batch.nbytes)

    monkeypatch.setattr(connectors._Cursor, "poll", rationed)
    monkeypatch.setattr(poller.PartitionPoller, "_gather", one_push)
    return allowed


def backfill(pair, slow_polls):
    """Return the most memory that the windows took, while one side came a hundred times slower than it could."""
    job = Harness(counted(*dict.fromkeys(spout for spout, _ in pair)))
    job.crash()
    for spout, partition in pair:
        for second in range(0, SECONDS, 10):
            columns = {"id": [0] * KEYS, "key": range(KEYS), "value": [1] * KEYS, "ts": [second * 1000] * KEYS}
            job.push(spout, columns, partition=partition)
    job.restore()
    most_bytes = 0
    for _ in range(SECONDS // 50):
        slow_polls[0] = 5
        job.advance("1s")
        most_bytes = max(most_bytes, sum(job._run.job_master.metrics()["state_bytes"].values()))
    job.finish()
    assert windows(job) == [(second, 2) for second in range(0, SECONDS, 10) for _ in range(KEYS)]
    return most_bytes


@pytest.mark.slow
@pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)
def test_state_stays_bounded_in_a_backfill(pair, slow_polls, monkeypatch):
    paced_bytes = backfill(pair, slow_polls)
    monkeypatch.setattr(watermarks, "_MIN_LEAD_US", SECONDS * 10**6)
    assert 0 < paced_bytes < backfill(pair, slow_polls) / 8


@pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)
def test_nothing_waits_for_one_that_is_behind_but_has_no_backlog(pair, slow_polls):
    behind, ahead = pair
    job = Harness(counted(*dict.fromkeys(spout for spout, _ in pair)))
    job.push(behind[0], at(1), partition=behind[1])
    for second in (100, 200, 300):
        job.push(ahead[0], at(second), partition=ahead[1])
    assert job._run.job_master.metrics()["rows_read"] == 1
    slow_polls[0] = 1
    job.advance("1ms")
    assert job._run.job_master.metrics()["rows_read"] == 4


def test_spouts_whose_rows_never_meet_do_not_wait_for_each_other(slow_polls):
    topology = counted()
    apart = topology.spout("apart", MemorySpout(ROW.empty_table()), event_time="ts", max_delay="0s")
    apart.sink("copy", MemorySink())
    job = Harness(topology)
    job.push("in", at(1), partition="slow")
    for second in (100, 200, 300):
        job.push("apart", at(second))
    assert job.output("copy").num_rows == 3
