"""The public way to the built-in decoders: a spout whose partitions return records as JSON, Avro or CSV bytes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.core.errors import BoltError
from streamgpu.core.location import mistake
from streamgpu.core.masking import is_secret
from streamgpu.devices.base import DeviceStream
from streamgpu.formats.base import Chunk, Decoded, Decoder, DecodingSpout, Rows, numbered
from streamgpu.formats.json.decoder import JsonDecoder, check_schema
from streamgpu.formats.messages import MessageDecoder, Messages, Values, blaming, check_has_fields, decode_in_parts
from streamgpu.formats.options import TextOptions
from streamgpu.kernels.kernel import Kernel


class EncodedRecords(Chunk):
    """Undecoded records, which the partition of an `EncodedSpout` returns from `poll`.

    `records` is a list or an Arrow array of bytes or strings, with one record in each. Or it is one `bytes` object
    with a record on each line. None and empty records are skipped. A rejected record is shown as `label` and its
    number, which counts up from `first`: "record 17".
    """

    def __init__(
        self, records: bytes | Sequence[bytes | str | None] | pa.Array, *, first: int, label: str = "record"
    ) -> None:
        if not len(records):
            raise BoltError("EncodedRecords needs at least one record. Have poll() return None when there is none.")
        if isinstance(records, bytes):
            records = pc.split_pattern(pa.array([records.removesuffix(b"\n")], pa.large_binary()), b"\n").values
        elif isinstance(records, str):
            raise BoltError("EncodedRecords takes a list of records, or lines as bytes, and not one string.")
        self._records = pa.array(records, pa.large_binary())
        self._first, self._label = first, label
        self.nbytes = self._records.total_values_length


class EncodedSpout(DecodingSpout):
    """A spout whose partitions return `EncodedRecords`, which the engine decodes into the columns of `schema`.

    Decoding runs on every core, fills only the columns that the topology uses, and sends bad records to `.rejected`.
    `format` is "json", "avro" or "csv". Avro records are bare, and `message_schema` is their writer's schema. CSV
    records have no header: their cells are in the order of `schema`, and the other options are those of `FileSpout`.
    """

    def __init__(
        self,
        schema: pa.Schema,
        *,
        format: str = "json",
        message_schema: str | Mapping[str, Any] | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        date_order: str | None = None,
        null_values: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(schema, pa.Schema):
            raise mistake(f"schema must be a pyarrow schema, not {type(schema).__name__}.")
        if format not in ("json", "avro", "csv"):
            raise mistake(f'format={format!r} must be "json", "avro" or "csv".')
        if (format == "avro") != (message_schema is not None):
            raise mistake('format="avro" needs the schema that its records have as message_schema=. No other takes it.')
        options = TextOptions.checked(
            delimiter=delimiter, decimal=decimal, date_order=date_order, null_values=null_values
        )
        if format != "csv" and options != TextOptions():
            raise mistake('delimiter=, decimal=, date_order= and null_values= are only for format="csv".')
        self.schema = schema
        self.__encoding = format, message_schema, options  # Mangled, so that no subclass overwrites it.
        self.make_decoder(schema)

    def make_decoder(self, wanted: pa.Schema) -> Decoder:
        """Avro and CSV are imported on demand, so that a job pays at start-up only for its own format."""
        format, message_schema, options = self.__encoding
        if format == "json":
            check_schema(wanted)
            return _EncodedRecordsDecoder(JsonMessageDecoder(wanted), maskable=True)
        if format == "csv":
            from streamgpu.formats.csv.messages import CsvMessageDecoder

            csv = CsvMessageDecoder(type(self).__name__, self.schema.names, wanted, options)
            return _EncodedRecordsDecoder(csv, maskable=not any(map(is_secret, self.schema.names)))
        from streamgpu.formats.avro import schema as avro
        from streamgpu.formats.avro.decoder import AvroDecoder

        with blaming("message_schema="):
            writer = avro.parse(avro.as_text(message_schema))
            check_has_fields(avro.columns_of(writer, self.schema), self.schema)
            decoder = AvroDecoder(writer, wanted, declared=self.schema, skip_empty=True)
            return _EncodedRecordsDecoder(decoder, maskable=False)


class _EncodedRecordsDecoder(Decoder):
    """The decoder of an `EncodedSpout`, which hands each chunk's records to their format's decoder."""

    def __init__(self, decoder: MessageDecoder, maskable: bool) -> None:
        self.name = f"decode {decoder.name}"
        self.on_device = decoder.on_device
        self._decoder, self._maskable = decoder, maskable

    def kernels(self, on_gpu: bool) -> Sequence[Kernel]:
        return self._decoder.kernels(on_gpu)

    def decode(self, chunk: EncodedRecords, stream: DeviceStream) -> Decoded:
        messages = Messages.of_array(chunk._records)
        return self._part(chunk, messages, decode_in_parts(self._decoder, messages, stream), len(messages))

    def _part(self, chunk: EncodedRecords, messages: Messages, values: Values, records: int) -> Decoded:
        """The first part counts all the chunk's `records`."""
        parents = np.arange(len(messages)) if values.parents is None else values.parents
        first, label, more = chunk._first, chunk._label, values.rest

        def payloads(rows: Rows) -> pa.Array:
            return messages.payloads(parents[rows])

        def origins(rows: Rows, ahead: int) -> pa.Array:
            return numbered(f"{label} ", parents[rows] + first)

        decoded = values.as_chunk(records, payloads, origins, self._maskable)
        decoded.rest = more and (lambda: self._part(chunk, messages, more(), 0))
        return decoded


class JsonMessageDecoder(MessageDecoder):
    """The decoder of messages that each hold one JSON object."""

    name = "JSON"
    on_device = True

    def __init__(self, wanted: pa.Schema, inferred: bool = False) -> None:
        self._decoder = JsonDecoder(wanted, inferred=inferred)

    def kernels(self, on_gpu: bool) -> Sequence[Kernel]:
        return self._decoder.kernels(on_gpu)

    def decode(self, messages: Messages, stream: DeviceStream) -> Values:
        places = messages.starts, messages.lengths
        rows = self._decoder.decode_messages(messages.data, messages.size, *places, stream, messages.room)
        return Values(rows.batch, rows.empty, rows.bad_rows, rows.reasons)
