"""The spout that reads a Kafka topic."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, get_args

import pyarrow as pa

from streamgpu.connectors.kafka.changes import change_decoder
from streamgpu.connectors.kafka.decoder import HOST_KERNELS, METADATA_TYPES, KafkaDecoder
from streamgpu.connectors.kafka.formats.builtin import ArrowFormat, make_format
from streamgpu.connectors.kafka.formats.debezium import DebeziumFormat
from streamgpu.connectors.kafka.formats.registry import SchemaRegistry
from streamgpu.connectors.kafka.keys import KeyFormat, MessageKey
from streamgpu.connectors.kafka.settings import FormatName, ReadOptions, check_settings
from streamgpu.connectors.kafka.tombstones import TombstoneDecoder
from streamgpu.core.connector import InputOrigin, SchedulingTraits, TopologyContext
from streamgpu.core.errors import suggest
from streamgpu.core.location import mistake
from streamgpu.core.options import PREVIEW_SUFFIX
from streamgpu.core.spout import Partition, Position
from streamgpu.core.time import MILLISECOND_US, Duration, from_datetime
from streamgpu.devices.cpu import CPU
from streamgpu.expr.arguments import check_choice
from streamgpu.formats.base import Decoder, DecodingSpout

if TYPE_CHECKING:
    from streamgpu.connectors.kafka.reader import TopicReader

IfLost = Literal["fail", "skip"]

_MAX_RACK_LENGTH = 255


class KafkaSpout(DecodingSpout):
    """A spout of the committed messages of every partition of a topic.

    `schema` is the values' columns. Without it they are inferred now: from `message_schema`, the registry or a sample.
    `format` is "json", "avro", "protobuf", "arrow", "raw" or "text". With `registry`, messages are in Confluent's
    framing, and `subject` is where their schema is, if not the topic's name and "-value". `message_schema` is an Avro
    schema or a Protobuf message class, which bare messages need.
    `start` is "earliest", "latest", or a time: a datetime, an ISO 8601 string or epoch milliseconds.
    `stop="latest"` ends the run at the messages that were there when it began.
    `metadata` adds columns for any of "key", "timestamp", "partition", "offset", "headers" and "tombstone"; a mapping
    renames them. With "tombstone", a tombstone is a row, in which the columns that `key` names come from the message's
    key, and the value's other columns are null. `key`, `key_format` and `key_schema` are as for a `KafkaSink`.
    `format="debezium"` makes an updating spout of a table's change events, in JSON or with `registry` in Avro. `schema`
    is then the table's, `key` names its key if the messages' keys do not, and `commit_time` names a column to add.
    `group` is the consumer group that shows the job's offsets to Kafka's tools: "streamgpu-" and the topology's name
    by default, and none if False. The spout never joins it. With `from_group`, a run that has no checkpoint starts at
    that group's offsets, and at `start` only where it has none.
    `client_rack` is where the job runs, so that the brokers can have it read from a replica that is near.
    `if_lost="skip"` reads on, with a warning, where records were deleted unread or a log has lost its end.
    `retry_for` is how long a partition or the registry may be out of reach during a run.
    `settings` are aiokafka's `security_protocol`, `ssl_context`, `sasl_*` and `client_id`.
    """

    scheduling_traits = SchedulingTraits(replayable=True)

    def __init__(
        self,
        topic: str,
        *,
        servers: str | Sequence[str],
        schema: pa.Schema | None = None,
        format: FormatName | Literal["debezium"] = "json",
        registry: str | SchemaRegistry | None = None,
        subject: str | None = None,
        message_schema: Any = None,
        start: str | datetime | int = "earliest",
        stop: Literal["latest"] | None = None,
        metadata: Sequence[str] | Mapping[str, str] = (),
        key: str | Sequence[str] | None = None,
        key_format: KeyFormat | None = None,
        key_schema: Any = None,
        commit_time: str | None = None,
        group: str | Literal[False] | None = None,
        from_group: bool = False,
        client_rack: str | None = None,
        if_lost: IfLost = "fail",
        retry_for: Duration = "1m",
        **settings: Any,
    ) -> None:
        self._settings = check_settings(topic, servers, retry_for, settings)
        self._format = make_format(self._settings, format, registry, subject, message_schema)
        if schema is not None and not isinstance(schema, pa.Schema):
            raise mistake(f"schema= must be a pyarrow schema, not {type(schema).__name__}.")
        if stop not in (None, "latest"):
            raise mistake(f'stop={stop!r} must be "latest", or None to read for ever.')
        if not (group is None or group is False or (isinstance(group, str) and group)):
            raise mistake(f"group={group!r} must be the name of a consumer group, or False for none.")
        self._group = group
        self._start = _parse_start(start)
        if client_rack is not None and not (isinstance(client_rack, str) and len(client_rack) <= _MAX_RACK_LENGTH):
            raise mistake(f"client_rack={client_rack!r} must be the name of a rack, as a broker has in broker.rack.")
        skips_lost = check_choice("if_lost", if_lost, get_args(IfLost)) == "skip"
        if from_group and not group:
            raise mistake("from_group= needs group=, the name of the consumer group to start from.")
        start_group = group if from_group and group else None
        self._options = ReadOptions(self._start, stop is not None, client_rack or "", skips_lost, start_group)
        if isinstance(self._format, DebeziumFormat):
            table = self._format.describe(schema, key, commit_time, self._sample)
            schema, self.changelog, key = table.schema, table.changelog, None
        elif commit_time is not None:
            raise mistake('commit_time= is only for format="debezium". A message\'s time is metadata=["timestamp"].')
        else:
            schema = self._format.infer(lambda: [value for _, value in self._sample()]) if schema is None else schema
            self._format.check_readable(schema)
        self._metadata = _metadata_columns(metadata, schema)
        self._listed: TopicReader | None = None
        self._context: TopologyContext | None = None
        self._key = MessageKey.of(self._settings, key, key_format, registry, None, key_schema)
        # A tombstone has only its key to say what it deletes, so a topic that is read with them is a table by that key.
        self._keeps_tombstones = "tombstone" in self._metadata
        self.partitioned_by_key = self._keeps_tombstones or bool(self.changelog and self.changelog.key)
        if self.changelog is not None and (self._keeps_tombstones or key_format is not None):
            raise mistake('format="debezium" reads keys and applies tombstones by itself.')
        if self.changelog is not None and self._metadata and not self.changelog.key:
            raise mistake("metadata= needs a table that has a key, since a delete has not the metadata of its row.")
        if self._key.columns and self._keeps_tombstones:
            self._key.check_readable(schema)
        elif self._key.columns or key_format is not None:
            raise mistake('A spout reads keys only to fill in tombstones. Give both key= and metadata=["tombstone"].')
        self.schema = pa.schema([*schema, *((name, METADATA_TYPES[part]) for part, name in self._metadata.items())])
        self.bounded = stop is not None

    def __repr__(self) -> str:
        return f"KafkaSpout({self._settings.topic!r}, servers={self._settings.server_list!r})"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_listed": None}

    def partitions(self) -> Sequence[str]:
        """During an unbounded run this answers from memory. Otherwise it fixes where the next run starts and stops."""
        listed = self._listed
        return (listed if listed is not None and listed.watching else self._list()).names

    def open(self, partition: str, position: Position | None) -> Partition:
        CPU.prepare(HOST_KERNELS)  # Here, since a compile would block the I/O thread.
        reader, context = self._listed or self._list(), self._context
        if context is None:
            return reader.open(partition, position)
        group = None if context.checkpointed else self._group_of(context.topology)
        return reader.open(partition, position, context.buffer_bytes, group)

    def set_topology_context(self, context: TopologyContext) -> None:
        self._context = context

    def first_position(self, partition: str) -> Position:
        return (self._listed or self._list()).first_position(partition)

    def committed(self, topology: str, positions: Mapping[str, Position]) -> None:
        if positions and (group := self._group_of(topology)) is not None:
            (self._listed or self._list()).commit(group, positions)

    def make_decoder(self, wanted: pa.Schema) -> Decoder:
        if isinstance(self._format, DebeziumFormat):
            return change_decoder(self._settings.topic, self._format, wanted, self._metadata, self._has_one_partition)
        if self._keeps_tombstones:
            return TombstoneDecoder(self._settings.topic, self._format, wanted, self._metadata, self._key)
        return KafkaDecoder(self._settings.topic, self._format, wanted, self._metadata)

    def input_origins(self, topology: str) -> Sequence[InputOrigin]:
        """One cluster has many addresses, so the topic's name alone counts."""
        return (
            []
            if self._start == "latest" or self._options.start_group
            else [InputOrigin(("kafka", self._settings.topic))]
        )

    def partition_hosts(self) -> dict[str, str]:
        """Return the host of each partition's leader, as last seen. A partition that has none just now is left out."""
        return (self._listed or self._list()).leaders

    def as_keyed_table(self) -> tuple["KafkaSpout", str]:
        """For a lookup join: a copy that also gives each message's key, and the name of that column."""
        if isinstance(self._format, ArrowFormat):
            raise mistake(
                'A topic that is a table needs one row in each message, which format="arrow" does not promise.'
            )
        keyed, name = copy.copy(self), self._metadata.get("key", "message key")
        keyed._keeps_tombstones, keyed._context = False, None  # The join deletes by the rows that are skipped.
        keyed._options, keyed._listed = replace(self._options, start_group=None), None  # A table is read whole.
        if "key" not in self._metadata:
            keyed._metadata = self._metadata | {"key": name}
            keyed.schema = self.schema.append(pa.field(name, pa.binary()))
        return keyed, name

    def _group_of(self, topology: str) -> str | None:
        """A look at a stream must not move the offsets of the job that it was taken from."""
        is_preview = topology.endswith(PREVIEW_SUFFIX) and not (self._context and self._context.checkpointed)
        return None if self._group is False or is_preview else self._group or f"streamgpu-{topology}"

    def _has_one_partition(self) -> bool:
        return len((self._listed or self._list()).names) == 1

    def _sample(self) -> list[tuple[bytes | None, bytes]]:
        from streamgpu.connectors.kafka.reader import sample_messages

        return sample_messages(self._settings, self._start)

    def _list(self) -> "TopicReader":
        from streamgpu.connectors.kafka.reader import TopicReader

        listed = self._listed = TopicReader(self._settings, self._options)
        return listed


def _parse_start(start: str | datetime | int) -> str | int:
    """A time becomes epoch milliseconds, rounded up."""
    if isinstance(start, str) and start in ("earliest", "latest"):
        return start
    try:
        moment = datetime.fromisoformat(start) if isinstance(start, str) else start
    except ValueError:
        moment = None
    if isinstance(moment, datetime):
        return max(0, -(-from_datetime(moment) // MILLISECOND_US))
    if type(moment) is int and 0 <= moment < 1 << 63:
        return moment
    raise mistake(
        f'start={start!r} must be "earliest", "latest" or a time: a datetime, a string such as '
        '"2024-03-01T12:00:00Z", or epoch milliseconds.'
    )


def _metadata_columns(metadata: Sequence[str] | Mapping[str, str], schema: pa.Schema) -> dict[str, str]:
    parts = [metadata] if isinstance(metadata, str) else metadata
    if not isinstance(parts, Sequence | Mapping):
        raise mistake(f'metadata={metadata!r} must be a list such as ["key", "timestamp"], or a mapping to new names.')
    columns: dict[str, str] = {}
    for part in parts:
        if not isinstance(part, str) or part not in METADATA_TYPES:
            near = suggest(str(part), METADATA_TYPES)
            raise mistake(f'A Kafka message has no "{part}". {near}metadata= takes {", ".join(METADATA_TYPES)}.')
        name = parts[part] if isinstance(parts, Mapping) else part
        if not isinstance(name, str) or not name:
            raise mistake(f'metadata= gives "{part}" the name {name!r}, which is not a column\'s name.')
        if name in schema.names or name in columns.values():
            raise mistake(
                f'The message\'s {part} would be a second column "{name}". '
                f'Give it another name: metadata={{"{part}": "kafka_{part}"}}.'
            )
        columns[part] = name
    return columns
