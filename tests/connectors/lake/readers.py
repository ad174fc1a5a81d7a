"""Makes each format's sink, drives it as the runtime does, and reads its table with Polars."""

from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import polars as pl
import pyarrow as pa
from deltalake import DeltaTable

import streamgpu as sg
from streamgpu.connectors import DeltaSink, IcebergSink, MemorySpout
from streamgpu.connectors.lake.iceberg_folder import FolderCatalog

MOMENT = datetime(2024, 2, 29, 1, 2, 3, tzinfo=UTC)
TYPED = {
    "i8": (pa.int8(), -128),
    "u8": (pa.uint8(), 255),
    "u32": (pa.uint32(), 2**32 - 1),
    "u64": (pa.uint64(), 2**64 - 1),
    "half": (pa.float16(), 1.5),
    "money": (pa.decimal128(9, 2), Decimal("-12.34")),
    "wide": (pa.decimal256(38, 3), Decimal(f"{10**30}.125")),
    "large text": (pa.large_string(), "é" * 5000),
    "view": (pa.string_view(), "v"),
    "a.b": (pa.dictionary(pa.int32(), pa.string()), "d"),
    "fixed": (pa.binary(2), b"ab"),
    "day": (pa.date64(), date(1969, 12, 31)),
    "seconds": (pa.timestamp("s", "Asia/Tokyo"), MOMENT),
    "naive": (pa.timestamp("ns"), MOMENT.replace(tzinfo=None)),
    "pair": (pa.list_(pa.uint16(), 2), [1, 65535]),
    "items": (pa.large_list(pa.struct({"at": pa.timestamp("ns", "UTC"), "n": pa.uint8()})), [{"at": MOMENT, "n": 200}]),
    "tags": (pa.map_(pa.large_string(), pa.uint32()), {"k": 7}),
}


@dataclass
class Delta:
    path: Path

    def sink(self, **options):
        return DeltaSink(self.path, **options)

    def scan(self):
        return pl.scan_delta(str(self.path))

    def read(self):
        return self.scan().collect()

    def numbers(self):
        return sorted(self.read()["n"])

    def commits(self):
        return DeltaTable(self.path).version()

    def live_files(self):
        return set(DeltaTable(self.path).file_uris())

    def orphans(self):
        found = {str(path) for path in self.path.rglob("*.parquet") if "_delta_log" not in path.parts}
        return [*(found - self.live_files()), *self.path.glob(".pending*")]

    def compact(self):
        DeltaTable(self.path).optimize.compact()

    def maintain(self):
        """What other engines do meanwhile: rewrite the files, and forget the history."""
        self.compact()
        table = DeltaTable(self.path)
        table.alter.set_table_properties({"delta.logRetentionDuration": "interval 0 seconds"})
        table.vacuum(0, dry_run=False, enforce_retention_duration=False, full=True)
        table.create_checkpoint()
        table.cleanup_metadata()


class Iceberg(Delta):
    def sink(self, **options):
        return IcebergSink(self.path, **options)

    def scan(self):
        return pl.scan_iceberg(str(self.path))

    def table(self):
        return FolderCatalog(str(self.path)).load_table("")

    def commits(self):
        return len(self.table().snapshots())

    def live_files(self):
        return {task.file.file_path for task in self.table().scan().plan_files()}

    def compact(self):
        (table := self.table()).overwrite(table.scan().to_arrow())

    def maintain(self):
        self.compact()
        table = self.table()
        table.maintenance.expire_snapshots().by_ids([each.snapshot_id for each in table.snapshots()[:-1]]).commit()


def numbers(*values):
    return pa.record_batch({"n": pa.array(values, pa.int64())})


def run(sink, rows, parallelism=None, **options):
    topology = sg.Topology("job")
    spout = MemorySpout(pa.table(rows), batch_rows=options.pop("batch_rows", None))
    topology.spout("in", spout).sink("out", sink, parallelism=parallelism)
    return topology.run(device="cpu", **options)


@contextmanager
def opened(sink, schema=numbers().schema, **context):  # noqa: B008
    sink.check(schema)
    sink.open(sg.Context("out", schema, **{"job_id": "job"} | context))
    try:
        yield sink
    finally:
        sink.close()
