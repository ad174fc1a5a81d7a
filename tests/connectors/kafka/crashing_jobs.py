"""The topologies that test_crashes.py runs in processes of their own."""

import os
import signal

import pyarrow as pa

import streamgpu as sg
from streamgpu.connectors import KafkaSink, KafkaSpout

EVENT = pa.schema({"n": pa.int64(), "key": pa.int64(), "ts": pa.int64()})


class Doomed(KafkaSink):
    """Kills its process at one step of the first transaction."""

    parallel = True
    die = None

    def prepare(self, checkpoint):
        prepared = super().prepare(checkpoint)
        self._pass("before the checkpoint", prepared)
        return prepared

    def commit(self, prepared):
        self._pass("before the commit", prepared)
        super().commit(prepared)
        self._pass("before the commit is recorded", prepared)

    def _pass(self, step, prepared):
        if prepared and step == self.die:
            os.kill(os.getpid(), signal.SIGKILL)


def build(
    servers: str, topic: str, stop: str | None = None, die: str | None = None, copy_only: bool = False, tasks: int = 1
):
    def sink(stream, name, parallelism=None, **arguments):
        output = Doomed(f"{topic}-{name}", servers=servers, **arguments)
        output.die = die
        stream.sink(name, output, parallelism=parallelism)

    topology, spout = sg.Topology("crashing"), KafkaSpout(topic, servers=servers, schema=EVENT, stop=stop)
    if copy_only:
        sink(topology.spout("in", spout), "copy")
        return topology
    events = topology.spout("in", spout, event_time="ts", max_delay="1s")
    sink(events, "copy", tasks, key="key")
    sink(events, "loose", guarantee="at_least_once")
    sink(events.key_by("key").window(sg.tumbling("1s")).aggregate(rows=sg.count(), total=sg.col("n").sum()), "windows")
    counts = events.key_by((sg.col("n") // 9).alias("nine")).aggregate(rows=sg.count())
    sink(counts.filter(sg.col("rows") < 9), "gaps", tasks, mode="upsert", compression="zstd")
    sink(events.late, "late")
    sink(events.rejected, "rejected")
    return topology
