"""The options of Flink's formats, which files and Kafka share."""

from dataclasses import dataclass

import pyarrow as pa

from streamgpu.core.errors import TopologyError
from streamgpu.expr.types import Family, family_of
from streamgpu.formats.options import JsonStyle
from streamgpu.scripts.options import KnownOptions, Options

COMMIT_TIME = "source.timestamp"
"""The metadata of a Debezium event that holds the time of its change."""
_JSON = KnownOptions(
    used=("ignore-parse-errors", "timestamp-format.standard", "fail-on-missing-field", "encode.ignore-null-fields"),
    tuning=("encode.decimal-as-plain-number", "decode.json-parser.enabled"),
    refused={"map-null-key.*": "A map has no null key."},
)
_REGISTRY = KnownOptions(
    used=("url", "subject", "basic-auth.user-info", "bearer-auth.token"),
    tuning=("basic-auth.credentials-source", "bearer-auth.credentials-source"),
    refused={"ssl.*": "The system's authorities are trusted.", "schema": "The table's columns make the schema."},
)
_KNOWN = {
    "json": _JSON,
    "debezium-json": _JSON | KnownOptions(tuning=("schema-include",)),
    "csv": KnownOptions(
        used=(
            "field-delimiter",
            "ignore-parse-errors",
            "null-literal",
            "disable-quote-character",
            "header",
            "escape-formulas",
        ),
        refused=dict.fromkeys(("quote-character", "escape-character", "allow-comments", "array-element-delimiter"), ""),
    ),
    "parquet": KnownOptions(
        tuning=(
            "utc-timezone",
            "write.int64.timestamp",
            "timestamp.time.unit",
            "compression",
            "block.size",
            "page.size",
        )
    ),
    "avro": KnownOptions(tuning=("codec",)),
    "avro-confluent": _REGISTRY,
    "debezium-avro-confluent": _REGISTRY,
    "raw": KnownOptions(used=("charset",)),
}


@dataclass(frozen=True)
class TableFormat:
    """A format by Flink's name, whose own options start with `prefix`."""

    name: str
    prefix: str
    options: Options

    @staticmethod
    def of(options: Options, option: str, names: tuple[str, ...]) -> "TableFormat":
        """`option` is 'format', 'key.format' or 'value.format', and may be one of `names`."""
        name = options.choice(option, {name: name for name in names})
        format = TableFormat(name, f"{option.removesuffix('format')}{name}.", options)
        for unused in "fail-on-missing-field", "encode.ignore-null-fields":
            if format.flag(unused):
                raise options.error(format.prefix + unused, f"'{format.prefix}{unused}' can only be 'false'.")
        options.choice(f"{format.prefix}charset", {"UTF-8": True}, "UTF-8")
        return format

    @property
    def known_options(self) -> KnownOptions:
        return _KNOWN[self.name].under(self.prefix)

    @property
    def is_debezium(self) -> bool:
        return self.name.startswith("debezium")

    @property
    def json_style(self) -> JsonStyle:
        styles: dict[str, JsonStyle] = {"SQL": "flink-sql", "ISO-8601": "flink-iso"}
        style = self.options.choice(f"{self.prefix}timestamp-format.standard", styles, "SQL")
        return style if self.name == "json" else "default"

    def check_columns(self, schema: pa.Schema | None) -> None:
        """Flink spells bytes in base64, and our JSON and CSV as text, so each would misread the other's."""
        for column in schema or ():
            if self.name in ("json", "csv") and _has_bytes(column.type):
                raise TopologyError(
                    f"BYTES in the format '{self.name}' is not supported, and column \"{column.name}\" has them. "
                    "As a STRING, it keeps the base64 that Flink writes."
                )

    def flag(self, name: str, default: bool = False) -> bool:
        return self.options.flag(self.prefix + name, default)

    def text(self, name: str) -> str | None:
        return self.options.text(self.prefix + name)


def _has_bytes(type: pa.DataType) -> bool:
    return family_of(type) is Family.BINARY or any(_has_bytes(type.field(at).type) for at in range(type.num_fields))
