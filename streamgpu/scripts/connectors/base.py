"""What a connector does for a table."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote

import pyarrow as pa

from streamgpu.columns.batch import OP
from streamgpu.connectors import FileSink
from streamgpu.core.errors import TopologyError
from streamgpu.core.sink import Sink
from streamgpu.core.spout import OLD_KEY, UNCHANGED, Spout
from streamgpu.dsl.exploring import DiscardingSink
from streamgpu.dsl.stream import Stream
from streamgpu.expr.api import Expr
from streamgpu.scripts.options import KnownOptions
from streamgpu.scripts.tables import TableDefinition
from streamgpu.sql.errors import error, unknown

_REJECTED = "scan.rejected.path"
_COMMON = KnownOptions(
    used=("connector", "sink.parallelism", "scan.watermark.idle-timeout", "scan.late-rows", _REJECTED),
    tuning=("scan.parallelism", "scan.watermark.emit.strategy", "scan.watermark.alignment.*"),
)


def metadata_column(key: str) -> str:
    """Return a name for it among a spout's columns, which is none of the table's own."""
    return f"metadata {key}"


@dataclass(frozen=True)
class TableSource:
    """A table's spout, and each piece of its metadata as an expression over the spout's columns."""

    spout: Spout
    metadata: Mapping[str, Expr] = field(default_factory=dict)
    renamed: Mapping[str, Expr] = field(default_factory=dict)
    """The physical columns that the spout has under other names."""

    @property
    def inferred(self) -> list[str]:
        """The columns of a table that declares none."""
        names = self.spout.schema.names
        return [name for name in names if name not in (OP, OLD_KEY, UNCHANGED) and not name.startswith("metadata ")]

    def event_time(self, column: Expr) -> Expr:
        """Return the event time of a record, given the column that the watermark is for."""
        return column

    def as_table(self, records: Stream) -> Stream:
        return records


class TableConnector:
    """Maps a table's options onto a spout and a sink. Making one checks their names, and connects to nothing."""

    metadata_keys: Collection[str] = ()
    can_be_looked_up = False
    """Whether a lookup join may read `lookup_source` for itself."""
    can_overwrite = False
    stores_rows = True
    skips_bad_records = False

    def __init__(self, table: TableDefinition) -> None:
        self.table, self.options = table, table.options
        self.name = self.options.required("connector")
        self.options.check(_COMMON | self.known_options(), f"The connector '{self.name}'")
        for column in table.columns:
            if column.metadata is not None and column.metadata not in self.metadata_keys:
                raise unknown(column.node.args["metadata"], "metadata key", column.metadata, self.metadata_keys)
        if table.partitioned_by and not self.can_overwrite:
            raise self.refusal(f"The connector '{self.name}' takes no PARTITIONED BY.")

    def known_options(self) -> KnownOptions:
        return KnownOptions()

    def source(self) -> TableSource:
        raise self.refusal(f"A table of the connector '{self.name}' cannot be read.")

    def lookup_source(self) -> TableSource:
        return self.source()

    def sink(self, schema: pa.Schema, overwrite: bool) -> Sink:
        """`schema` has the columns that an INSERT gives."""
        raise self.refusal(f"A table of the connector '{self.name}' cannot be written.")

    def sink_of_rejected(self) -> Sink | None:
        """With none, a record that cannot be read stops the job."""
        if _REJECTED in self.options:
            return FileSink(self.folder(_REJECTED), format="json", if_exists="append")
        return DiscardingSink() if self.skips_bad_records else None

    def folder(self, option: str) -> str:
        """Return a path as a `FileSink` takes it. Flink's scripts often spell a local one as a URI."""
        path = self.options.required(option)
        return unquote(path.removeprefix("file://")) if path.startswith("file:///") else path

    def refusal(self, message: str) -> TopologyError:
        return error(self.table.node.this, message)

    def metadata_in(self, schema: pa.Schema, *writable: str) -> dict[str, str]:
        """Return the column of each piece of metadata that an INSERT gives."""
        given = [each for each in self.table.columns if each.metadata and each.name in schema.names]
        for column in given:
            if column.metadata not in writable:
                raise error(column.node.this, f"'{column.metadata}' cannot be written. Declare the column VIRTUAL.")
        return {each.metadata: each.name for each in given if each.metadata}

    def uses(self, *keys: str) -> bool:
        return any(column.metadata in keys for column in self.table.columns)
