"""Turns fetched record batches into rows: values through their format's decoder, and the rest as more columns."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from streamgpu.columns.batch import Batch
from streamgpu.columns.column import ArrowColumn
from streamgpu.columns.sizes import ceiling_bytes
from streamgpu.connectors.kafka.formats.base import MessageFormat
from streamgpu.core.errors import ConnectorError
from streamgpu.devices.base import DeviceStream
from streamgpu.formats.base import Chunk, Decoded, Decoder, Rows, numbered
from streamgpu.formats.json.decoder import PADDING
from streamgpu.formats.kafka.compression import MAX_PLAIN_BYTES, join_payloads
from streamgpu.formats.kafka.index import Batches, list_batches
from streamgpu.formats.kafka.layout import BatchError, OversizeError
from streamgpu.formats.kafka.records import HEADERS_TYPE, TIME_TYPE, Records, check_batches, find_records, read_records
from streamgpu.formats.kafka.table import SIZE
from streamgpu.formats.messages import Messages, Values, decode_in_parts
from streamgpu.kernels.kernel import Kernel

METADATA_TYPES = {
    "key": pa.binary(),
    "timestamp": TIME_TYPE,
    "partition": pa.int32(),
    "offset": pa.int64(),
    "headers": HEADERS_TYPE,
    "tombstone": pa.bool_(),
}

HOST_KERNELS = list_batches, check_batches, find_records, join_payloads


@dataclass(slots=True)
class KafkaChunk(Chunk):
    """A range of offsets in one partition, as the record batches that were fetched."""

    partition: int
    first: int
    stop: int
    """Its records are those of `runs` from offset `first` to this one."""
    runs: list[Batches]
    note_expansion: Callable[[float], None]
    """Tells its partition how many times their size the batches were when decompressed."""
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.nbytes = sum(run.totals[SIZE] for run in self.runs)

    def halves(self) -> tuple["KafkaChunk", "KafkaChunk"]:
        """Cut a chunk of several record batches in two."""
        runs = self.runs if len(self.runs) > 1 else list(self.runs[0].split(len(self.runs[0].table) // 2))
        head, tail = runs[: len(runs) // 2], runs[len(runs) // 2 :]
        middle = head[-1].next_offset
        return replace(self, stop=middle, runs=head), replace(self, first=middle, runs=tail)


class KafkaDecoder(Decoder):
    """The decoder of Kafka chunks: values go through their format's decoder, and metadata becomes more columns."""

    def __init__(self, topic: str, format: MessageFormat, wanted: pa.Schema, metadata: Mapping[str, str]) -> None:
        """`metadata` gives a column's name for each of some `METADATA_TYPES`."""
        self._topic = topic
        self._maskable = format.maskable
        self._names = wanted.names
        self._metadata = {part: name for part, name in metadata.items() if name in wanted.names}
        self._values = format.decoder(pa.schema(field for field in wanted if field.name not in metadata.values()))
        self.name = f"decode Kafka record batches and {self._values.name}"
        self.on_device = self._values.on_device

    def kernels(self, on_gpu: bool) -> Sequence[Kernel]:
        return [*(() if on_gpu else HOST_KERNELS), *self._values.kernels(on_gpu)]

    def decode(self, chunk: KafkaChunk, stream: DeviceStream) -> Decoded:
        return self._decode_first([chunk], stream)

    def _decode_first(self, chunks: list[KafkaChunk], stream: DeviceStream) -> Decoded:
        """Decode the first chunk, halving it until it decompresses to a bounded size. The others come as the `rest`."""
        chunk, *later = chunks
        while (records := self._read_bounded(chunk, stream)) is None:
            chunk, tail = chunk.halves()
            later.insert(0, tail)
        chunk.note_expansion(records.size / chunk.nbytes)
        messages = Messages(records.data, records.size, records.starts, records.lengths)
        rest = functools.partial(self._decode_first, later, stream) if later else None
        return self._part(chunk.partition, records, messages, decode_in_parts(self._values, messages, stream), rest)

    def _read_bounded(self, chunk: KafkaChunk, stream: DeviceStream) -> Records | None:
        """Return None if the chunk is too large, and can be halved."""
        if len(chunk.runs) == len(chunk.runs[0].table) == 1:
            return read_chunk(self._topic, chunk, self._metadata, stream)
        try:
            return read_chunk(self._topic, chunk, self._metadata, stream, min(ceiling_bytes(stream), MAX_PLAIN_BYTES))
        except ConnectorError as error:
            if isinstance(error.__cause__, OversizeError):
                return None
            raise

    def _part(
        self, partition: int, records: Records, whole: Messages, values: Values, rest: Callable[[], Decoded] | None
    ) -> Decoded:
        """Add the metadata to one part of the values of `records`. `rest` is what follows their last part."""
        messages, offsets, arrays, batch, more = whole, records.offsets, dict(records.fields), values.batch, values.rest
        if (parents := values.parents) is not None:
            messages, offsets = messages.take(parents), offsets[parents]
            arrays = {part: array.take(parents) for part, array in arrays.items()}
        if self._metadata:
            if "offset" in self._metadata:
                arrays["offset"] = pa.array(offsets)
            if "tombstone" in self._metadata:
                arrays["tombstone"] = pa.array(messages.lengths < 0)
            if "partition" in self._metadata:
                arrays["partition"] = pa.repeat(pa.scalar(partition, pa.int32()), len(offsets))
            columns = batch.columns | {name: ArrowColumn(arrays[part]) for part, name in self._metadata.items()}
            values.batch = Batch(batch.rows, {name: columns[name] for name in self._names}, batch.keep)

        def origins(chosen: Rows, ahead: int) -> pa.Array:
            return numbered(f"topic {self._topic}, partition {partition}, offset ", offsets[chosen])

        decoded = values.as_chunk(len(offsets), messages.payloads, origins, self._maskable)
        decoded.rest = rest if more is None else lambda: self._part(partition, records, whole, more(), rest)
        return decoded


def read_chunk(
    topic: str, chunk: KafkaChunk, metadata: Collection[str], stream: DeviceStream, most_bytes: int = MAX_PLAIN_BYTES
) -> Records:
    try:
        return read_records(chunk.runs, chunk.first, chunk.stop, metadata, stream, PADDING, most_bytes)
    except BatchError as error:
        where = f"offsets {chunk.first} to {chunk.stop - 1} of partition {chunk.partition}"
        raise ConnectorError(f'Cannot read {where} of Kafka topic "{topic}": {error}.') from error
