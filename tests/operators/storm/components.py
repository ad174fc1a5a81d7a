"""Ordinary pystorm components, which know nothing of streamgpu. Run as `python components.py NAME`."""

import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from pystorm import BatchingBolt, Bolt, ReliableSpout, Spout, TicklessBatchingBolt


class Sentences(ReliableSpout):
    """Emits the lines of a file, less those that it has noted as acked."""

    def initialize(self, conf, context):
        self.acked = Path(conf["acked"])
        done = set(map(int, self.acked.read_text().split()))
        self.lines = [each for each in enumerate(Path(conf["text"]).read_text().splitlines()) if each[0] not in done]

    def next_tuple(self):
        if self.lines:
            number, line = self.lines.pop(0)
            self.emit([line], tup_id=number, need_task_ids=True)

    def ack(self, tup_id):
        with self.acked.open("a") as file:
            print(tup_id, file=file)
        super().ack(tup_id)


class Untidy(Spout):
    def initialize(self, conf, context):
        self.tuples = [[self.task_id], ["x"], [1, 2], [None]]

    def next_tuple(self):
        if self.tuples:
            self.emit(self.tuples.pop(0))


class DyingSpout(Spout):
    def next_tuple(self):
        raise KeyError("no such queue")


class StallingSpout(Spout):
    def next_tuple(self):
        self.log("waiting for the queue")
        time.sleep(600)


class Split(Bolt):
    def process(self, tup):
        for word in tup.values.line.split():
            self.emit([word])


class Unanchored(Split):
    auto_anchor = False


class NeverAcks(Unanchored):
    auto_ack = False


class Count(Bolt):
    def initialize(self, conf, context):
        self.counts = Counter()

    def process(self, tup):
        self.counts[tup.values[0]] += 1
        self.emit([tup.values[0], self.counts[tup.values[0]]])


class CountOnTicks(Count):
    def process(self, tup):
        self.counts[tup.values[0]] += 1

    def process_tick(self, tup):
        while self.counts:
            self.emit(self.counts.popitem())


class _Batches:
    def group_key(self, tup):
        return tup.values[0]

    def process_batch(self, key, tups):
        self.emit([key, len(tups)])


class Batching(_Batches, BatchingBolt):
    pass


class Tickless(_Batches, TicklessBatchingBolt):
    secs_between_batches = 0.2


class Echo(Bolt):
    def process(self, tup):
        self.emit(tup.values)


class Router(Bolt):
    def process(self, tup):
        tasks = sorted(int(task) for task, name in self.context["task->component"].items() if name == "direct")
        (n,) = tup.values
        print("got", n, flush=True)
        self.emit([n], stream="picked", direct_task=tasks[n % len(tasks)])
        ids = self.emit([n], need_task_ids=True)
        names = [self.context["task->component"][str(each)] for each in ids]
        self.emit([f"{self.topology_name} {self.component_name} {tup.component}/{tup.stream} {names}"], stream="notes")
        self.log(f"routed {n}", level="warning")


class Flaky(Bolt):
    """Raises at its first sight of an odd number, and at every sight of a negative one."""

    exit_on_exception = False

    def initialize(self, conf, context):
        self.seen = set()

    def process(self, tup):
        (n,) = tup.values
        if n < 0 or (n % 2 and n not in self.seen):
            self.seen.add(n)
            raise ValueError(f"cannot take {n}")
        self.ack(tup)
        self.emit([n])


class Faulty(Bolt):
    """Notes its own pid and that of a child, and then goes wrong."""

    def initialize(self, conf, context):
        child = subprocess.Popen(["sleep", "600"], stdin=subprocess.DEVNULL)  # It keeps the output open.
        Path(conf["pids"]).write_text(f"{os.getpid()} {child.pid}\n")

    def process(self, tup):
        print("last words", file=sys.stderr, flush=True)
        match self.storm_conf["fault"]:
            case "raises":
                raise KeyError("no such key")
            case "is killed":
                os.kill(os.getpid(), 9)
            case "stalls":
                time.sleep(600)
            case "babbles":
                os.write(1, b"hello\nend\n")
            case "emits text":
                self.emit(["one"])
            case "emits two":
                self.emit([1, 2])
            case "emits elsewhere":
                self.emit([1], stream="other")
            case "emits directly":
                self.emit([1], direct_task=7)


if __name__ == "__main__":
    globals()[sys.argv[1]]().run()
