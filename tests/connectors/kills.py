"""Kills a real process that runs a windowed job, again and again, for sinks that write to a server."""

import json
import random
import signal
import subprocess
import sys
import time

KILLS = 20
LINES = 40_000

# It tells of each poll and commit, and reads slowly until its last run, so that kills land in work in progress.
JOB = """
import os, sys, time
import pyarrow as pa
import streamgpu as sg
from streamgpu.connectors import *
from streamgpu.connectors.files.partition import FilePartition

def tell(kind, name, sign):
    original = getattr(kind, name)
    def told(self, value):
        if value:
            os.write(1, sign)
        return original(self, value)
    setattr(kind, name, told)

poll = FilePartition.poll
if sys.argv[2] == "slow":
    sizes = iter([1500] * 40)  # Then a line or two at a time, so that slow commits cannot use up the file.
    FilePartition.poll = lambda self, _: time.sleep(0.01) or poll(self, next(sizes, 60))
    tell(FilePartition, "poll", b".")
    for kind in FileSink, PostgresSink, DeltaSink, IcebergSink:
        tell(kind, "commit", b"c")

topology = sg.Topology("bids")
schema = pa.schema({{"line": pa.int64(), "auction": pa.int64(), "ts": pa.int64()}})
bids = topology.spout("bids", FileSpout("bids.jsonl", schema=schema), event_time="ts", max_delay="2s")
totals = bids.key_by("auction").window(sg.tumbling("10s")).aggregate(bids=sg.count(), total=sg.col("line").sum())
tasks = int(sys.argv[3])
{sinks}
topology.run(device="cpu", threads=int(sys.argv[1]), checkpoint="state", checkpoint_interval="20ms")
"""


class KillTest:
    def __init__(self, folder, sinks):
        """`sinks` is code that adds them to the streams `bids` and `totals`. `tasks` differs from run to run."""
        self._folder, self._job, self._rng = folder, JOB.format(sinks=sinks), random.Random(0)
        with (folder / "bids.jsonl").open("w") as file:
            for line in range(LINES):
                ts = 1_700_000_000_000 + 400 * line - self._rng.randrange(1500)
                print(json.dumps({"line": line, "auction": self._rng.randrange(30), "ts": ts}), file=file)

    def kill_and_finish(self, progress, kills=KILLS):
        """`progress` measures what has been published."""
        seen = set()
        for kill in range(kills):
            with self._launch("slow") as process:
                sign, count = (b"c", self._rng.randint(1, 3)) if kill % 2 else (b".", self._rng.randint(2, 20))
                while kill % 4 == 3 and process.stdout.read(1) == b"c":
                    pass  # Half of the kills at a commit leave out those that the tasks repeat as they start.
                while count and (told := process.stdout.read(1)):
                    count -= told == sign
                time.sleep(self._rng.random() * 0.01)
                process.kill()
                assert (count, process.wait()) == (0, -signal.SIGKILL), process.stderr.read().decode()
            seen.add(progress())
        assert len(seen) > kills // 6, "the kills did not land among commits"
        with self._launch("fast") as process:
            assert (process.communicate()[1].decode(), process.returncode) == ("", 0)

    def expected(self, duck):
        rows = f"read_json('{self._folder}/bids.jsonl')"
        query = f"SELECT ts - ts % 10000, auction, count(*), sum(line) FROM {rows} GROUP BY ALL ORDER BY ALL"
        return duck.sql(query).fetchall()

    def _launch(self, pace):
        command = [sys.executable, "-c", self._job, str(self._rng.randint(1, 3)), pace, str(self._rng.randint(1, 3))]
        return subprocess.Popen(command, cwd=self._folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
