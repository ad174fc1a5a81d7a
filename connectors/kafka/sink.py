"""The sink that writes a Kafka topic."""

import copy
import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, get_args

import pyarrow as pa

from streamgpu.columns.batch import OP
from streamgpu.connectors.kafka.client import io_thread
from streamgpu.connectors.kafka.formats.builtin import JsonFormat, make_format
from streamgpu.connectors.kafka.formats.registry import SchemaRegistry
from streamgpu.connectors.kafka.keys import KeyFormat, MessageKey
from streamgpu.connectors.kafka.outgoing import EncodedRows, MessageEncoder, MessageLayout
from streamgpu.connectors.kafka.settings import FormatName, check_settings
from streamgpu.connectors.kafka.upserts import UpsertBuffer
from streamgpu.core.bolt import Context
from streamgpu.core.connector import SchedulingTraits
from streamgpu.core.errors import GO_BACK, ConnectorError, DataError, TopologyError
from streamgpu.core.location import mistake
from streamgpu.core.sink import Sink
from streamgpu.core.time import MILLISECOND_US, Duration, parse_duration
from streamgpu.expr.arguments import check_choice
from streamgpu.formats.kafka.compression import CODEC_NUMBERS
from streamgpu.formats.kafka.layout import PLAIN
from streamgpu.formats.options import JsonStyle, check_json_style

if TYPE_CHECKING:
    from streamgpu.connectors.kafka.producer import Producer
    from streamgpu.connectors.kafka.transactions import TransactionManager

Mode = Literal["append", "upsert"]
Guarantee = Literal["exactly_once", "at_least_once"]
Compression = Literal["gzip", "snappy", "lz4", "zstd"]

_HOLD_SECONDS = 1.0  # How long a retraction waits for its key's insertion, where no checkpoint sets the time.
_MAX_PREFIX_LENGTH = 200
_NEEDS_KEY = 'mode="upsert" needs key=, since the stream has none. Give a constant column if there is only one row.'
_log = logging.getLogger("streamgpu")


class KafkaSink(Sink):
    """A sink that writes each row to a topic as one message, or for Arrow IPC many rows.

    With checkpoints it is exactly-once: read-committed readers see the rows of a checkpoint when that is complete.
    With `guarantee="at_least_once"`, or with no checkpoints, they see rows at once, and a run after a failure repeats
    some. `guarantee="exactly_once"` refuses to run without checkpoints.

    `format` is "json", "avro", "protobuf", "arrow", "raw" or "text". With `registry`, messages are in Confluent's
    framing, and `subject` is where their schema is, if not the topic's name and "-value". `message_schema` is an Avro
    schema or a Protobuf message class, which bare messages need. `json_style` can spell times and maps as Flink does.
    `mode="upsert"` applies an updating stream by key: an update is one message, and a delete is a tombstone.
    `key` names the columns that are the message's key and pick its partition, as in Java's producer. They stay in the
    value too. For upserts they are by default the stream's own key. One column is its bytes or its text, so 42 is
    b"42", and several are a JSON object. With `key_format` they are a record in that format, framed if there is a
    `registry`; `key_subject` and `key_schema` are then what `subject` and `message_schema` are for the value.
    `timestamp` names the column of the messages' times. `headers` lists the columns that go in headers and not in the
    value, or maps headers' names to them, or names one column that holds a map or a list of each row's headers.
    A row that the format cannot hold, or that the broker will never take, goes to the sink's `.rejected`.
    `transactional_id_prefix` starts the ids that the broker's ACLs must allow.
    `transaction_timeout` is how long rows wait for their commit. A job that has crashed must be back within it.
    `accept_loss` is the number of a checkpoint whose transaction has expired, to go on without its rows.
    `retry_for` is how long a broker may be out of reach during a run.
    `settings` are aiokafka's `security_protocol`, `ssl_context`, `sasl_*` and `client_id`.
    """

    parallel = True
    scheduling_traits = SchedulingTraits(holds_gil=False)
    tick_every = "200ms"

    def __init__(
        self,
        topic: str,
        *,
        servers: str | Sequence[str],
        mode: Mode = "append",
        key: str | Sequence[str] | None = None,
        format: FormatName = "json",
        registry: str | SchemaRegistry | None = None,
        subject: str | None = None,
        message_schema: Any = None,
        json_style: JsonStyle = "default",
        key_format: KeyFormat | None = None,
        key_subject: str | None = None,
        key_schema: Any = None,
        timestamp: str | None = None,
        headers: str | Sequence[str] | Mapping[str, str] = (),
        compression: Compression | None = None,
        guarantee: Guarantee | None = None,
        transactional_id_prefix: str = "streamgpu-",
        transaction_timeout: Duration = "15m",
        accept_loss: int | None = None,
        retry_for: Duration = "1m",
        **settings: Any,
    ) -> None:
        self._settings = check_settings(topic, servers, retry_for, settings)
        upserts = check_choice("mode", mode, get_args(Mode)) == "upsert"
        values = make_format(self._settings, format, registry, subject, message_schema)
        keys = MessageKey.of(self._settings, key, key_format, registry, key_subject, key_schema)
        check_json_style(json_style, "json" in (format, key_format) and registry is None)
        for each in values, keys.format:
            if isinstance(each, JsonFormat):
                each.style = json_style
        if key_format is not None and not (keys.columns or upserts):
            raise mistake("key_format= needs key=.")
        self._layout = MessageLayout.of(values, keys, timestamp, headers, upserts)
        self.changelog_mode = "upsert" if upserts else "retract"
        if compression is not None:
            check_choice("compression", compression, get_args(Compression))
        prefix = transactional_id_prefix
        if not isinstance(prefix, str) or not prefix.isprintable() or len(prefix) > _MAX_PREFIX_LENGTH:
            raise mistake(f"transactional_id_prefix={prefix!r} must be text of up to {_MAX_PREFIX_LENGTH} characters.")
        if guarantee is not None and guarantee not in get_args(Guarantee):
            raise mistake(f'guarantee={guarantee!r} must be "exactly_once" or "at_least_once".')
        self._timeout_us = parse_duration(transaction_timeout, "transaction_timeout")
        if not 0 < self._timeout_us // MILLISECOND_US < 1 << 31:
            raise mistake(f"transaction_timeout={transaction_timeout!r} must be from 1 ms to 24 days.")
        if accept_loss is not None and type(accept_loss) is not int:
            raise mistake(f"accept_loss={accept_loss!r} must be the number of the checkpoint that the error named.")
        self._codec = PLAIN if compression is None else CODEC_NUMBERS[compression]
        self._prefix = prefix
        self._guarantee = guarantee
        self._accept_loss = accept_loss
        self._producer: Producer | None = None
        self._transactions: TransactionManager | None = None

    def __repr__(self) -> str:
        return f"KafkaSink({self._settings.topic!r}, servers={self._settings.server_list!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "KafkaSink":
        """Copies share the settings and the formats, whose TLS contexts and token providers cannot be copied."""
        twin = object.__new__(type(self))
        memo |= {id(self._settings): self._settings, id(self._layout): self._layout}
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def check(self, schema: pa.Schema) -> None:
        layout, self._schema = self._layout, schema
        layout.check(schema)
        if layout.upserts and not layout.key.columns:
            if OP not in schema.names:
                raise mistake(_NEEDS_KEY)
            return  # Which columns are the value may depend on the key, which `check_update_key` brings.
        layout.format.encoder(layout.value_schema(schema))

    def check_update_key(self, key: Sequence[str]) -> Sequence[str]:
        """Changes are in order only within one key of the stream, so two such keys must not share a message key."""
        if not (columns := self._layout.key.columns or tuple(key)):
            raise mistake(_NEEDS_KEY)
        if missing := [name for name in key if name not in columns]:
            raise mistake(f'key= lacks "{missing[0]}", which the stream is updated by. Add that, or give no key=.')
        self._layout = replace(self._layout, key=replace(self._layout.key, columns=columns))
        self.check(self._schema)
        return columns

    def partition_key(self) -> Sequence[str] | None:
        return self._layout.key.columns or None

    def open(self, ctx: Context) -> None:
        from streamgpu.connectors.kafka.producer import Producer

        if self._guarantee == "exactly_once" and ctx.job_id is None:
            raise TopologyError('guarantee="exactly_once" needs checkpoints. Run with checkpoint=, or --checkpoint.')
        upserts = self._layout.upserts
        if upserts and not self._layout.key.columns:
            raise mistake(_NEEDS_KEY)
        self._ctx = ctx
        self._exactly_once = ctx.job_id is not None and self._guarantee != "at_least_once"
        self._encoder = MessageEncoder(self._layout, ctx.schema)
        self._changes = UpsertBuffer(ctx.buffer_bytes) if upserts and OP in ctx.schema.names else None
        self._producer = Producer(
            self._settings,
            transactional=self._exactly_once,
            buffer_bytes=ctx.buffer_bytes,
            codec=self._codec,
            upserts=upserts,
        )
        if self._exactly_once:
            self._use_transactions()

    def write(self, batch: pa.RecordBatch) -> None:
        self._reject_refused()
        self._write(batch)
        self._send_tombstones(-math.inf)

    def on_tick(self) -> None:
        assert self._producer is not None
        self._producer.check()
        self._reject_refused()
        if self._ctx.job_id is None:
            self._send_tombstones(time.monotonic() - _HOLD_SECONDS)
        if self._transactions is not None:
            self._transactions.check_age()

    def prepare(self, checkpoint: int) -> bytes:
        assert self._producer is not None
        self._send_tombstones(math.inf)
        self._producer.drain()
        self._reject_refused()  # It may raise, which must leave the transaction open to be aborted.
        return self._use_transactions().prepare(checkpoint) if self._exactly_once else b""

    def commit(self, prepared: bytes) -> None:
        """Whatever the guarantee is now, since the run that prepared it may have had another."""
        from streamgpu.connectors.kafka.client.errors import ProducerFencedError
        from streamgpu.connectors.kafka.transactions import PreparedTransaction

        if not prepared:
            return
        transaction = PreparedTransaction.decode(prepared)
        try:
            self._use_transactions().commit(transaction)
        except ProducerFencedError as error:
            loss, number = transaction.loss(error.code), transaction.checkpoint
            if number != self._accept_loss:
                raise ConnectorError(
                    f"{loss} To go on without them, give this sink accept_loss={number}. To write them again, "
                    f"{GO_BACK}."
                ) from None
            _log.warning("%s Going on without them (accept_loss=%d).", loss, number)

    def abort(self) -> None:
        """Rows that were written outside a transaction cannot be taken back."""
        if self._transactions is not None:
            self._transactions.abort()

    def close(self) -> None:
        producer, transactions, self._producer, self._transactions = self._producer, self._transactions, None, None
        if producer is not None:
            io_thread.run(producer.close())
        if transactions is not None:
            transactions.close()

    def _write(self, rows: pa.RecordBatch) -> None:
        """An encoder fails for a whole batch, so that is halved until the row at fault is alone."""
        try:
            keys = self._encoder.keys(rows)
        except DataError as error:
            if rows.num_rows == 1:
                self._ctx.reject(rows, str(error))
            for half in _halves(rows.num_rows):
                self._write(rows[half])
            return
        if self._changes is not None:
            rows, keys = self._changes.add(rows, keys, time.monotonic())
        if rows.num_rows:
            self._send(rows, keys)

    def _send(self, rows: pa.RecordBatch, keys: pa.Array | None, *, tombstones: bool = False) -> None:
        try:
            encoded = self._encoder.encode(rows, keys, tombstones=tombstones)
        except DataError as error:
            if rows.num_rows == 1 and not tombstones:
                self._ctx.reject(rows, str(error))
            if rows.num_rows == 1 and self._layout.upserts:  # Or the topic would keep the key's old row.
                self._produce(self._encoder.encode(rows, keys, tombstones=True, with_headers=False))
            for half in _halves(rows.num_rows):
                self._send(rows[half], None if keys is None else keys[half], tombstones=tombstones)
        else:
            self._produce(encoded)

    def _produce(self, encoded: EncodedRows) -> None:
        assert self._producer is not None
        if self._exactly_once:
            self._use_transactions().write(encoded)
        else:
            self._producer.send(encoded, self._producer.partition(encoded))

    def _send_tombstones(self, came_by: float) -> None:
        if self._changes is not None and (deletes := self._changes.take_deletes(came_by)) is not None:
            self._send(*deletes, tombstones=True)

    def _reject_refused(self) -> None:
        assert self._producer is not None
        for rows, reasons in self._producer.take_refused():
            self._ctx.reject(rows, reasons)

    def _use_transactions(self) -> "TransactionManager":
        from streamgpu.connectors.kafka.transactions import TransactionManager

        if self._transactions is None:
            assert self._producer is not None and self._ctx.job_id is not None
            self._transactions = TransactionManager(self._producer, self._ctx, self._timeout_us, self._prefix)
        return self._transactions


def _halves(count: int) -> list[slice]:
    return [slice(count // 2), slice(count // 2, count)] if count > 1 else []
