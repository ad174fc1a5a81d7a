"""Joins the decoder of Kafka chunks to that of Debezium's changes, which needs each message's key and time."""

from collections.abc import Callable, Mapping

import pyarrow as pa

from streamgpu.connectors.kafka.decoder import METADATA_TYPES, KafkaDecoder
from streamgpu.connectors.kafka.formats.debezium import DebeziumFormat
from streamgpu.formats.debezium.changes import ChangeDecoder, MessageKeys

_NEEDED = {part: f"\0message {part}" for part in ("key", "tombstone", "timestamp")}


def change_decoder(
    topic: str, format: DebeziumFormat, wanted: pa.Schema, metadata: Mapping[str, str], is_ordered: Callable[[], bool]
) -> ChangeDecoder:
    """`metadata` is the spout's. `is_ordered` says whether the topic has one partition."""
    table, keys = format.table, None
    metadata = {part: name for part, name in metadata.items() if name in wanted.names}
    if table.key:
        metadata = _NEEDED | metadata
        keys = MessageKeys(format.key_decoder(), format.has_message_key, *(metadata[part] for part in _NEEDED))
    columns = [*table.event_columns(wanted), *((name, METADATA_TYPES[part]) for part, name in metadata.items())]
    return ChangeDecoder(table, wanted, KafkaDecoder(topic, format, pa.schema(columns), metadata), keys, is_ordered)
