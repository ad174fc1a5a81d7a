"""Users' bolts, whose output is right only if all their state comes back from a checkpoint."""

from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

import streamgpu as sg

BUCKET_MS = 4_000
_VALUE = pa.schema({"value": pa.int64()})


class Delay(sg.Bolt):
    """Keeps rows in per-task state, holding the watermark, until a tick. It adds the end of each one's bucket."""

    schema = pa.schema({"key": pa.int64(), "value": pa.int64(), "end": pa.int64()})
    tick_every = "400ms"

    def open(self, ctx):
        self.waiting = ctx.state.list("waiting", ctx.schema)

    def process(self, batch, out):
        self.waiting.append(batch)
        out.hold(pc.min(self.waiting.table()["ts"]).as_py())

    def on_tick(self, out):
        if rows := self.waiting.table():
            ends = [(ts // BUCKET_MS + 1) * BUCKET_MS for ts in rows["ts"].to_pylist()]
            out.emit({"key": rows["key"], "value": rows["value"], "end": ends}, time=rows["ts"])
        self.waiting.clear()
        out.hold(None)

    finish = on_tick


class Sum(sg.Bolt):
    """Sums by `keys` in keyed state, and gives the sums at the end."""

    schema = pa.schema({"key": pa.int64(), "value": pa.int64()})
    keys = ("key",)

    def open(self, ctx):
        self.sums = ctx.state.keyed("sums", _VALUE)

    def process(self, batch, out):
        added = Counter()
        for row in batch.to_pylist():
            added[tuple(row[name] for name in self.keys)] += row["value"]
        keys = dict(zip(self.keys, map(list, zip(*added, strict=True)), strict=True))
        before = self.sums.get(keys)["value"].fill_null(0)
        self.sums.put(keys, {"value": pc.add(before, pa.array(added.values()))})

    def finish(self, out):
        out.emit(self.sums.table())


class SumBuckets(Sum):
    """Gives each bucket's sum when its timer fires."""

    keys = ("key", "end")

    def open(self, ctx):
        super().open(ctx)
        self.state = ctx.state

    def process(self, batch, out):
        super().process(batch, out)
        self.state.set_timers(batch, batch["end"])

    def on_timer(self, keys, out):
        out.emit({"key": keys["key"], "value": self.sums.get(keys)["value"]}, parents=list(range(len(keys))))
        self.sums.delete(keys)

    def finish(self, out):
        assert not self.sums.table(), "a timer was lost"


class Hoard(sg.Bolt):
    """Gives all its rows at the end, and does not forget them: a second `finish` would repeat them."""

    def open(self, ctx):
        self.rows = ctx.state.list("rows", ctx.schema)

    def process(self, batch, out):
        self.rows.append(batch)

    def finish(self, out):
        out.emit(self.rows.table())
