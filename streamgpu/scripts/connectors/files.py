"""The connector 'filesystem'."""

import re
from typing import Any, get_args

import pyarrow as pa

from streamgpu.connectors import FileSink, FileSpout
from streamgpu.connectors.files.sink import IfExists
from streamgpu.core.errors import TopologyError
from streamgpu.core.sink import Sink
from streamgpu.expr.api import col
from streamgpu.scripts.connectors.base import TableConnector, TableSource, metadata_column
from streamgpu.scripts.connectors.formats import COMMIT_TIME, TableFormat
from streamgpu.scripts.options import KnownOptions

_FORMATS: dict[str, Any] = {
    "json": "json",
    "csv": "csv",
    "parquet": "parquet",
    "avro": "avro",
    "raw": "text",
    "debezium-json": "debezium",
}
_SPELLINGS = {
    "csv": ("encoding", "date-order", "decimal"),
    "json": ("encoding", "date-order", "quoted-numbers"),
    "raw": ("encoding",),
    "debezium-json": ("encoding",),
}
"""The options that settle what an untidy file does not show for itself. They are only for reading."""
_FOLLOW, _SIZE, _AGE = (
    "source.monitor-interval",
    "sink.rolling-policy.file-size",
    "sink.rolling-policy.rollover-interval",
)
_KNOWN = KnownOptions(
    used=("path", "format", _FOLLOW, _SIZE, _AGE, "sink.if-exists"),
    tuning=(
        *("sink.rolling-policy.check-interval", "sink.rolling-policy.inactivity-interval", "auto-compaction"),
        *("compaction.*", "sink.shuffle-by-partition.enable", "source.report-statistics"),
    ),
    refused={
        "sink.partition-commit.*": "A file appears whole, and no _SUCCESS file is written.",
        "partition.*": "",
        "source.path.regex-pattern": "Put a glob in 'path'.",
    },
)


class FileConnector(TableConnector):
    """A `FileSpout` and a `FileSink`."""

    can_overwrite = True

    def known_options(self) -> KnownOptions:
        self._format = TableFormat.of(self.options, "format", tuple(_FORMATS))
        self.skips_bad_records = self._format.flag("ignore-parse-errors")
        self.can_be_looked_up = not (self._format.is_debezium or _FOLLOW in self.options or self.skips_bad_records)
        self.metadata_keys = [COMMIT_TIME] * self._format.is_debezium
        spellings = KnownOptions(used=_SPELLINGS.get(self._format.name, ())).under(self._format.prefix)
        return _KNOWN | self._format.known_options | spellings

    def source(self) -> TableSource:
        format, schema = self._format, self.table.schema
        format.check_columns(schema)
        settings: dict[str, Any] = {"schema": schema, "follow": self.options.duration(_FOLLOW) is not None}
        settings |= {"encoding": format.text("encoding"), "date_order": format.text("date-order")}
        if format.name == "csv":
            settings |= self._csv_settings(schema)
        if format.name == "json" and (schema is not None or format.text("quoted-numbers") is not None):
            settings["quoted_numbers"] = format.flag("quoted-numbers", True)
        if format.is_debezium:
            commit_time = metadata_column(COMMIT_TIME) if self.uses(COMMIT_TIME) else None
            settings |= {"key": self.table.key or None, "commit_time": commit_time}
        if format.name == "raw" and schema is not None:
            if len(schema) != 1:
                raise self.refusal("The format 'raw' takes one column, of STRING or BYTES.")
            settings["schema"] = pa.schema({"line": schema[0].type})
        spout = FileSpout(self.options.required("path"), format=_FORMATS[format.name], **settings)
        renamed = {schema[0].name: col("line")} if format.name == "raw" and schema is not None else {}
        return TableSource(spout, {COMMIT_TIME: col(metadata_column(COMMIT_TIME))}, renamed)

    def _csv_settings(self, schema: pa.Schema | None) -> dict[str, Any]:
        """Flink's files have no header, so a table that declares its columns takes them by their places."""
        format = self._format
        delimiter = format.text("field-delimiter")
        if delimiter is not None:
            delimiter = re.sub(
                r"\\u([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), delimiter.replace("\\t", "\t")
            )
        settings: dict[str, Any] = {"delimiter": delimiter}
        if (null := format.text("null-literal")) is not None:
            settings["null_values"] = [null]
        if format.text("disable-quote-character") is not None:
            settings["quoting"] = not format.flag("disable-quote-character")
        if (mark := format.text("decimal")) is not None:
            settings["decimal"] = mark
        if (header := format.text("header")) is not None:
            settings["header"] = self.options.integer("csv.header") if header.isdigit() else int(format.flag("header"))
        if schema is None:
            return settings
        # Our own sink writes the null of a lone column as NA, since a blank line is no record.
        usual = {"null_values": ["NA"] * (len(schema) == 1), "quoting": True, "skip_empty_rows": False, "decimal": "."}
        return usual | {"header": 0} | settings | {"delimiter": delimiter or ","}

    def sink(self, schema: pa.Schema, overwrite: bool) -> Sink:
        format, options = self._format, self.options
        if format.name not in ("json", "csv", "parquet"):
            raise options.error("format", f"Files of '{format.name}' can be read, and not written.")
        self.metadata_in(schema)
        format.check_columns(schema)
        if overwrite and self.table.partitioned_by:
            raise TopologyError(
                "INSERT OVERWRITE of a partitioned table is not supported, since it must keep the partitions that get "
                "no rows. Write to a table of one partition's folder, or replace them all with 'sink.if-exists'."
            )
        as_written = {"field-delimiter": ",", "null-literal": "", "disable-quote-character": "false"}
        for name in (*as_written, *_SPELLINGS.get(format.name, ())):
            if format.text(name) not in (None, as_written.get(name)):
                raise options.error(format.prefix + name, "This option is supported only for reading.")
        limits = {"max_file_bytes": options.size(_SIZE), "max_file_age": options.duration(_AGE)}
        settings: dict[str, Any] = {name: limit for name, limit in limits.items() if limit is not None}
        if_exists = options.choice("sink.if-exists", {each: each for each in get_args(IfExists)}, "fail")
        return FileSink(
            self.folder("path"),
            **settings,
            format=_FORMATS[format.name],
            if_exists="replace" if overwrite else if_exists,
            partition_by=self.table.partitioned_by,
            header=format.flag("header", self.table.schema is None),
            escape_formulas=format.flag("escape-formulas", True),
            json_style=format.json_style,
        )
