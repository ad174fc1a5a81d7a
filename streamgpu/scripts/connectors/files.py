"""The connector 'filesystem'."""

import re
from typing import Any, get_args

import pyarrow as pa

from streamgpu.connectors import FileSink, FileSpout
from streamgpu.connectors.files.sink import IfExists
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
        return _KNOWN | self._format.known_options

    def source(self) -> TableSource:
        format, schema = self._format, self.table.schema
        settings: dict[str, Any] = {"schema": schema, "follow": self.options.duration(_FOLLOW) is not None}
        if format.name == "csv":
            settings |= self._csv_settings(schema)
        if format.name == "json" and schema is not None:
            settings["quoted_numbers"] = True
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
        if format.flag("disable-quote-character"):
            settings["quoting"] = False
        if schema is None:
            return settings
        # Our own sink writes the null of a lone column as NA, since a blank line is no record.
        usual = {"null_values": ["NA"] * (len(schema) == 1), "quoting": True, "skip_empty_rows": False, "decimal": "."}
        return usual | settings | {"delimiter": delimiter or ",", "header": int(format.flag("header"))}

    def sink(self, schema: pa.Schema, overwrite: bool) -> Sink:
        format, options = self._format, self.options
        if format.name not in ("json", "csv", "parquet"):
            raise options.error("format", f"Files of '{format.name}' can be read, and not written.")
        self.metadata_in(schema)
        for name, usual in ("field-delimiter", ","), ("null-literal", ""), ("disable-quote-character", "false"):
            if format.text(name) not in (None, usual):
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
