"""The spout that reads a Delta table, and then its later commits."""

import os
from collections.abc import Sequence

import pyarrow as pa

from streamgpu.columns.batch import OP
from streamgpu.columns.types import plain_schema
from streamgpu.connectors.lake.delta_log import table_folder
from streamgpu.connectors.lake.delta_reader import DeltaPartition, DeltaPosition, DeltaSource
from streamgpu.connectors.lake.delta_sink import DeltaSink
from streamgpu.connectors.lake.table import require_extra
from streamgpu.core.connector import InputOrigin, SchedulingTraits
from streamgpu.core.location import mistake
from streamgpu.core.sink import Sink
from streamgpu.core.spout import Changelog, Partition, Position, Standing
from streamgpu.formats.base import Decoder, DecodingSpout

_LOG = "log"


class DeltaSpout(DecodingSpout):
    """A spout of the Delta table in the local folder `path`, as it is when the job first runs.

    With `follow` it goes on with the rows that later commits add. A commit that updates or deletes rows then stops the
    job, unless `changes` makes the stream an updating one.
    """

    scheduling_traits = SchedulingTraits(splittable=False, replayable=True)  # Workers might see different versions.

    def __init__(self, path: str | os.PathLike[str], *, follow: bool = False, changes: bool = False) -> None:
        require_extra("DeltaSpout", "deltalake", "delta")
        for name, value in ("follow", follow), ("changes", changes):
            if not isinstance(value, bool):
                raise mistake(f"{name}={value!r} must be True or False.")
        self._source = DeltaSource(table_folder(path), changes)
        self.bounded = not follow
        self.schema = plain_schema(self._source.columns)
        if changes:
            if OP in self.schema.names:
                raise mistake(f'the table has a column "{OP}", so it cannot be read with changes=True.')
            self.schema, self.changelog = self.schema.append(pa.field(OP, pa.string())), Changelog()

    def __repr__(self) -> str:
        return f"DeltaSpout({self._source.root!r})"

    def partitions(self) -> Sequence[str]:
        return [_LOG]

    def restore_positions(self, stored: Standing) -> Standing:
        """Choose the last version to read, once, so that a job which resumes still reads the table of one moment.

        A table that is not followed has a partition for each file, which then has a watermark of its own.
        """
        if not stored and self.bounded:
            start = self._source.start()
            files = range(len(self._source.snapshot(start.version)))
            standing = {f"file {n}": (start._replace(file=n, one_file=True)._asdict(), False) for n in files}
            return standing | {_LOG: (start.next_version()._asdict(), False)}
        if self.bounded and all(finished for _, finished in stored.values()) and (last := stored[_LOG][0]):
            return {_LOG: (last | {"until": self._source.start().version}, True)}  # It takes up what is new.
        return stored

    def open(self, partition: str, position: Position | None) -> Partition:
        start = self._source.start() if position is None else DeltaPosition(**position)
        if not (self.bounded or start.one_file):
            start = start._replace(until=None)
        elif start.until is None:  # An earlier run followed the table.
            start = start._replace(until=self._source.start().version)
        return DeltaPartition(self._source, self.schema, start)

    def make_decoder(self, wanted: pa.Schema) -> Decoder:
        return self._source.decoder(wanted)

    def input_origins(self, topology: str) -> Sequence[InputOrigin]:
        return [InputOrigin(("delta", self._source.table_id))]

    def reads_output_of(self, sink: Sink) -> bool:
        """One that does not follow has chosen its version before the sink commits."""
        is_same = isinstance(sink, DeltaSink) and os.path.realpath(sink._path) == os.path.realpath(self._source.root)
        return is_same and not self.bounded
