"""streamgpu on the very scripts that Flink runs. It takes tasks as `ours.py` does."""

import json
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq

import streamgpu as sg
from benchmarks.jobs.flink.scripts import script
from benchmarks.jobs.ours import Tally
from benchmarks.suite.task import Task
from streamgpu.connectors import MemorySink
from streamgpu.scripts.connectors.base import TableConnector
from streamgpu.scripts.jobs import topology_of
from streamgpu.scripts.options import KnownOptions
from streamgpu.scripts.session import ScriptSession
from streamgpu.sql.errors import SqlText
from streamgpu.topologies.nexmark.queries import count_char

_SIDE_VALUES = tuple(map(str, range(10_000)))


@sg.udf
def side_input(key: int) -> str | None:
    """Nexmark's fixed table, as a constant of the kernel."""
    return _SIDE_VALUES[key] if 0 <= key < len(_SIDE_VALUES) else None


def topology_for(task: Task, sink: sg.Sink) -> sg.Topology:
    """The benchmark adds a connector and two functions to Flink in Java. Here they are added in Python."""

    class TallyConnector(TableConnector):
        stores_rows = False

        def known_options(self) -> KnownOptions:
            return KnownOptions(tuning=("path",))

        def sink(self, *_: object) -> sg.Sink:
            return sink

    classes = {"Scripts$SideInput": side_input, "Scripts$CountChar": count_char}
    session = ScriptSession(connectors={"tally": TallyConnector}, classes=classes)
    return topology_of(session.parse(SqlText(script(task), "script")), session, task.job)


def run(task: Task) -> int:
    sink = MemorySink() if task.keep_rows else Tally()
    written = topology_for(task, sink).run(threads=task.threads, device=task.device).rows_written
    if not task.keep_rows:
        return sink.rows
    pq.write_table(sink.table(), Path(task.out, "rows.parquet"))
    return written


if __name__ == "__main__":
    for line in sys.argv[1:] or sys.stdin:
        started, cpu_started = time.perf_counter(), time.process_time()
        rows = run(Task(**json.loads(line)))
        print("cost", time.perf_counter() - started, time.process_time() - cpu_started, rows, flush=True)
