"""The sink that writes a Kafka topic."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from streamgpu.columns.column import Kind, kind_of
from streamgpu.connectors.kafka import io_thread
from streamgpu.connectors.kafka.settings import check_settings
from streamgpu.core.bolt import Context
from streamgpu.core.errors import suggest
from streamgpu.core.location import mistake
from streamgpu.core.sink import Sink
from streamgpu.core.time import Duration
from streamgpu.formats.json.encoder import JsonEncoder

if TYPE_CHECKING:
    from streamgpu.connectors.kafka.producer import Producer


class KafkaSink(Sink):
    """Writes each row to a topic as one JSON object. A run that ends well has written every row exactly once.

    `key` names the column that is the message's key and picks its partition, as in Java's producer. Text and binary
    keys are their bytes; others are their text, so 42 is b"42". The column stays in the value too.
    `retry_for` is how long a partition may be out of reach during a run.
    `settings` are aiokafka's `security_protocol`, `ssl_context`, `sasl_*` and `client_id`.
    """

    tick_every = "200ms"

    def __init__(
        self,
        topic: str,
        *,
        servers: str | Sequence[str],
        key: str | None = None,
        format: str = "json",
        retry_for: Duration = "1m",
        **settings: Any,
    ) -> None:
        self._settings = check_settings(topic, servers, format, retry_for, settings)
        if key is not None and not isinstance(key, str):
            raise mistake(f"key={key!r} must be the name of one column.")
        self._key = key
        self._producer: Producer | None = None

    def __repr__(self) -> str:
        return f"KafkaSink({self._settings.topic!r}, servers={self._settings.server_list!r})"

    def check(self, schema: pa.Schema) -> None:
        JsonEncoder(schema)
        if self._key is None:
            return
        if self._key not in schema.names:
            raise mistake(
                f'The key of Kafka topic "{self._settings.topic}" is column "{self._key}", which the stream does not '
                f"have. {suggest(self._key, schema.names)}Its columns are {', '.join(schema.names)}."
            )
        if kind_of(type := schema.field(self._key).type) is None and not pa.types.is_decimal(type):
            raise mistake(f'Column "{self._key}" is {type}, which cannot be a Kafka key. Make a string column of it.')

    def open(self, ctx: Context) -> None:
        from streamgpu.connectors.kafka.producer import Producer

        self._encoder = JsonEncoder(ctx.schema)
        self._producer = Producer(self._settings)

    def write(self, batch: pa.RecordBatch) -> None:
        assert self._producer is not None
        keys = None if self._key is None else batch[self._key]
        if keys is not None and kind_of(keys.type) is not Kind.STRING:
            keys = keys.cast(pa.large_string())
        self._producer.send(keys, self._encoder.encode(batch, newline=False))

    def on_tick(self) -> None:
        assert self._producer is not None
        self._producer.check()

    def prepare(self, checkpoint: int) -> bytes:
        assert self._producer is not None
        self._producer.flush()
        return b""

    def abort(self) -> None:
        self.close()

    def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            io_thread.run(producer.close())
