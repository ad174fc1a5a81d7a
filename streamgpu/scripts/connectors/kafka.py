"""The connectors 'kafka' and 'upsert-kafka'."""

import re
import ssl
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import pyarrow as pa

from streamgpu import connectors
from streamgpu.core.masking import remember_secret
from streamgpu.core.sink import Sink
from streamgpu.dsl.builder import BoltBuilder
from streamgpu.dsl.changes import last_to_arrive
from streamgpu.dsl.stream import Stream
from streamgpu.expr.api import Expr, col, lit, when
from streamgpu.scripts.connectors.base import TableConnector, TableSource, metadata_column
from streamgpu.scripts.connectors.formats import COMMIT_TIME, TableFormat
from streamgpu.scripts.options import KnownOptions
from streamgpu.sql.operands import operation

_PLAIN_FORMATS = "json", "avro", "avro-confluent", "raw"
_SERVERS, _GROUP, _RESET = "properties.bootstrap.servers", "properties.group.id", "properties.auto.offset.reset"
_JAAS, _AUTHORITY = "properties.sasl.jaas.config", "properties.ssl.truststore.location"
_AUTHORITY_TYPE, _TIMEOUT = "properties.ssl.truststore.type", "properties.transaction.timeout.ms"
_COMPRESSION, _GUARANTEE = "properties.compression.type", "sink.delivery-guarantee"
_CLIENT = {
    "properties.security.protocol": "security_protocol",
    "properties.sasl.mechanism": "sasl_mechanism",
    "properties.sasl.kerberos.service.name": "sasl_kerberos_service_name",
    "properties.client.id": "client_id",
}
_CLIENT_TUNING = """acks batch.size buffer.memory connections.max.idle.ms delivery.timeout.ms enable.auto.commit
auto.commit.interval.ms enable.idempotence enable.metrics.push fetch.* heartbeat.interval.ms linger.ms max.block.ms
max.in.flight.* max.partition.fetch.bytes max.poll.* max.request.size metadata.max.age.ms receive.buffer.bytes
reconnect.backoff.* request.timeout.ms retries retry.backoff.* send.buffer.bytes session.timeout.ms"""
_KNOWN = KnownOptions(
    used=(
        *(
            "topic",
            "format",
            "value.format",
            "key.format",
            "value.fields-include",
            "scan.bounded.mode",
            _SERVERS,
            _GROUP,
        ),
        *(*_CLIENT, _JAAS, _AUTHORITY, _AUTHORITY_TYPE, "properties.client.rack", "properties.isolation.level"),
        *(_GUARANTEE, "sink.transactional-id-prefix", _TIMEOUT, _COMPRESSION, "sink.partitioner"),
    ),
    tuning=(
        *(f"properties.{name}" for name in _CLIENT_TUNING.split()),
        *("scan.topic-partition-discovery.interval", "sink.buffer-flush.*", "sink.transaction-naming-strategy"),
    ),
    refused={
        "topic-pattern": "Make a table of each topic, and a view of their UNION ALL.",
        "key.fields-prefix": "A key's columns are in the value too, under the same names.",
        "scan.*.specific-offsets": "",
        "scan.bounded.timestamp-millis": "",
        "properties.ssl.*": f"Of TLS's settings, only a '{_AUTHORITY}' in PEM is taken.",
    },
)
_SCANNING = KnownOptions(used=("key.fields", "scan.startup.mode", "scan.startup.timestamp-millis", _RESET))
_METADATA = "timestamp", "partition", "offset", "headers"
_COMMIT_TIME = f"value.{COMMIT_TIME}"
_LOGIN = re.compile(r"""\b(username|password)\s*=\s*(?:"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|([^\s;]+))""")


class KafkaConnector(TableConnector):
    """A `KafkaSpout` and a `KafkaSink`."""

    value_formats: tuple[str, ...] = (*_PLAIN_FORMATS, "debezium-json", "debezium-avro-confluent")
    own_options = _SCANNING

    def known_options(self) -> KnownOptions:
        options = self.options
        if "format" in options and "value.format" in options:
            raise options.error("format", "Give 'format' or 'value.format', and not both.")
        self._value = TableFormat.of(
            options, "value.format" if "value.format" in options else "format", self.value_formats
        )
        self._key = TableFormat.of(options, "key.format", _PLAIN_FORMATS) if "key.format" in options else None
        self.skips_bad_records = self._value.flag("ignore-parse-errors")
        self.metadata_keys = ["topic", *_METADATA, *[_COMMIT_TIME] * self._value.is_debezium]
        options.choice("value.fields-include", {"ALL": True}, "ALL")
        options.choice("sink.partitioner", dict.fromkeys(("default", "round-robin")), "default")
        options.choice("properties.isolation.level", {"read_committed": True}, "read_committed")
        of_key = self._key.known_options if self._key else KnownOptions()
        return _KNOWN | self.own_options | self._value.known_options | of_key

    def source(self) -> TableSource:
        if self.table.key and not self._value.is_debezium:
            raise self.refusal("These messages only add rows, so they have no PRIMARY KEY. Use 'upsert-kafka'.")
        options, group = self.options, self.options.text(_GROUP)
        starts = {"group-offsets": None, "earliest-offset": "earliest", "latest-offset": "latest", "timestamp": "time"}
        start: Any = options.choice("scan.startup.mode", starts, "group-offsets")
        if start == "time":
            options.required("scan.startup.timestamp-millis")
            start = options.integer("scan.startup.timestamp-millis")
        settings = {"start": start}
        if start is None:
            reset = options.choice(_RESET, {"earliest": "earliest", "latest": "latest"}, "earliest")
            settings = {"start": reset, "from_group": bool(group)}
        if self._value.is_debezium:
            commit_time = metadata_column(_COMMIT_TIME) if self.uses(_COMMIT_TIME) else None
            settings |= {"key": self.table.key or None, "commit_time": commit_time}
        return TableSource(self._spout([], settings), self._metadata())

    def _spout(self, more_metadata: list[str], settings: dict[str, Any]) -> Any:
        metadata = [*filter(self.uses, _METADATA), *more_metadata]
        return connectors.KafkaSpout(
            **self._client() | self._value_settings(self.table.schema) | settings,
            schema=self.table.schema,
            metadata={key: metadata_column(key) for key in metadata},
            stop=self.options.choice("scan.bounded.mode", {"unbounded": None, "latest-offset": "latest"}, "unbounded"),
            group=self.options.text(_GROUP),
            client_rack=self.options.text("properties.client.rack"),
        )

    def _metadata(self) -> dict[str, Expr]:
        columns = {key: col(metadata_column(key)) for key in (*_METADATA, _COMMIT_TIME)}
        return columns | {
            "topic": lit(self.options.required("topic")),
            "headers": operation("as_map", columns["headers"]),
        }

    def sink(self, schema: pa.Schema, overwrite: bool) -> Sink:
        if self._value.is_debezium:
            raise self.refusal("Debezium's events can be read, and not written. Use 'upsert-kafka'.")
        key = [name.strip() for name in (self.options.text("key.fields") or "").split(";") if name.strip()]
        if bool(key) != bool(self._key):
            raise self.refusal("A key needs both 'key.format' and 'key.fields'.")
        return self._sink(schema, key, "append")

    def _sink(self, schema: pa.Schema, key: list[str], mode: Any) -> Sink:
        options, metadata = self.options, self.metadata_in(schema, "timestamp", "headers")
        values = pa.schema(each for each in schema if each.name != metadata.get("headers"))
        settings = self._client() | self._value_settings(values) | self._key_settings(schema, key)
        if self._key and self._key.text("subject"):
            settings["key_subject"] = self._key.text("subject")
        if (timeout_ms := options.integer(_TIMEOUT)) is not None:
            settings["transaction_timeout"] = timedelta(milliseconds=timeout_ms)
        if (prefix := options.text("sink.transactional-id-prefix")) is not None:
            settings["transactional_id_prefix"] = prefix
        if _GUARANTEE in options:
            guarantees = {"exactly-once": "exactly_once"} | dict.fromkeys(("at-least-once", "none"), "at_least_once")
            settings["guarantee"] = options.choice(_GUARANTEE, guarantees)
        codecs: dict[str, Any] = {"none": None} | {each: each for each in ("gzip", "snappy", "lz4", "zstd")}
        styles = [each.json_style for each in (self._value, self._key) if each and each.name == "json"]
        return connectors.KafkaSink(
            **settings,
            mode=mode,
            json_style=styles[0] if styles and "registry" not in settings else "default",
            timestamp=metadata.get("timestamp"),
            headers=metadata.get("headers", ()),
            compression=options.choice(_COMPRESSION, codecs, "none"),
        )

    def _client(self) -> dict[str, Any]:
        options = self.options
        if ";" in options.required("topic"):
            raise options.error("topic", "A table has one topic. Make a view of several tables' UNION ALL.")
        settings: dict[str, Any] = {ours: options.text(theirs) for theirs, ours in _CLIENT.items() if theirs in options}
        for name, *spellings in _LOGIN.findall(options.text(_JAAS) or ""):
            settings[f"sasl_plain_{name}"] = re.sub(r"\\(.)", r"\1", "".join(spellings))
        if _JAAS in options:
            if "sasl_plain_password" not in settings:
                raise options.error(_JAAS, f"'{_JAAS}' is supported only with a username and a password.")
            remember_secret(settings["sasl_plain_password"])
        if _AUTHORITY in options:
            options.choice(_AUTHORITY_TYPE, {"PEM": True})
            # A function of the file's text, since a context cannot be sent to a cluster's workers.
            try:
                with open(options.required(_AUTHORITY)) as file:
                    settings["ssl_context"] = partial(ssl.create_default_context, cadata=file.read())
                settings["ssl_context"]()
            except (OSError, ValueError, TypeError) as problem:
                raise options.error(_AUTHORITY, f"This file of certificates cannot be read: {problem}") from None
        return settings | {"topic": options.required("topic"), "servers": options.required(_SERVERS)}

    def _value_settings(self, schema: pa.Schema | None) -> dict[str, Any]:
        format = self._value
        format.check_columns(schema)
        if format.name == "raw":
            return {"format": "text" if schema is None or schema[0].type == pa.string() else "raw"}
        if format.name == "avro":
            return {"format": "avro", "message_schema": self._avro_schema(schema)}
        settings = {"format": "debezium" if format.is_debezium else format.name.removesuffix("-confluent")}
        if not format.name.endswith("confluent"):
            return settings
        username, colon, password = (format.text("basic-auth.user-info") or "").partition(":")
        remember_secret(password)
        login: dict[str, Any] = {"username": username, "password": password} if colon else {}
        url = self.options.required(f"{format.prefix}url")
        registry = connectors.SchemaRegistry(url, token=format.text("bearer-auth.token"), **login)
        return settings | {"registry": registry, "subject": format.text("subject")}

    def _key_settings(self, schema: pa.Schema | None, key: list[str]) -> dict[str, Any]:
        format = self._key
        if format is None:
            return {}
        if missing := [name for name in key if schema is not None and name not in schema.names]:
            raise self.options.error("key.fields", f'The table has no column "{missing[0]}".')
        fields = None if schema is None else pa.schema(map(schema.field, key))
        format.check_columns(fields)
        if format.name == "raw":
            if len(key) != 1 or (fields is not None and fields[0].type not in (pa.string(), pa.binary())):
                raise self.options.error("key.format", "A key in the format 'raw' is one column, of STRING or BYTES.")
            return {"key": key}
        registries = [each.text("url") for each in (format, self._value)]
        if registries[0] != registries[1]:
            message = "The key and the value must both have one schema registry or none, unless the key is 'raw'."
            raise self.options.error("key.format", message)
        bare = {"key_schema": self._avro_schema(fields)} if format.name == "avro" else {}
        return {"key": key, "key_format": format.name.removesuffix("-confluent")} | bare

    def _avro_schema(self, schema: pa.Schema | None) -> dict[str, Any]:
        """Bare messages have the schema that Flink derives, in which only a nullable column is a union."""
        from streamgpu.formats.avro.encoder import schema_for
        from streamgpu.formats.messages import SchemaError

        if schema is None:
            raise self.refusal("The format 'avro' needs the table's columns.")
        try:
            record = schema_for(schema, "record")
        except SchemaError as problem:
            raise self.refusal(f"Avro {problem}.") from None
        required = self.table.required
        fields = [{"name": f["name"], "type": f["type"][1]} if f["name"] in required else f for f in record["fields"]]
        return record | {"fields": fields}


@dataclass(frozen=True)
class _Upserts(TableSource):
    """The source of a topic in which each message replaces or deletes the row that has its key."""

    key: tuple[str, ...] = ()

    def event_time(self, column: Expr) -> Expr:
        """A tombstone has no value, so its time is its message's."""
        sent, is_gone = col(metadata_column("timestamp")), col(metadata_column("tombstone"))
        return when(is_gone).then(column.fill_null(sent)).otherwise(column)

    def as_table(self, records: Stream) -> Stream:
        bolt = BoltBuilder(records._graph, records._port, f"{records._port.node.name}-table")
        return records._at(last_to_arrive(bolt, self.key, col(metadata_column("tombstone"))))


class UpsertKafkaConnector(KafkaConnector):
    """A topic that is a table: the last message of each key is its row, and a tombstone deletes that."""

    value_formats = _PLAIN_FORMATS
    own_options = KnownOptions()

    def known_options(self) -> KnownOptions:
        if not self.table.key:
            raise self.refusal("A table of 'upsert-kafka' needs a PRIMARY KEY.")
        self.options.required("key.format")
        known = super().known_options()
        self.can_be_looked_up = not self.skips_bad_records
        return known

    def lookup_source(self) -> TableSource:
        """The join keeps the last message of each key by itself."""
        return TableSource(self._spout([], {}), self._metadata())

    def source(self) -> TableSource:
        keys = self._key_settings(self.table.schema, list(self.table.key))
        spout = self._spout(["tombstone", *["timestamp"] * bool(self.table.watermark)], keys)
        return _Upserts(spout, self._metadata(), key=self.table.key)

    def sink(self, schema: pa.Schema, overwrite: bool) -> Sink:
        return self._sink(schema, list(self.table.key), "upsert")
