"""Makes rows of tombstones, which are otherwise skipped, so that a topic of upserts can be read as a changelog."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from streamgpu.columns.batch import Batch
from streamgpu.columns.column import ArrowColumn, Column
from streamgpu.columns.convert import to_arrow
from streamgpu.connectors.kafka.decoder import METADATA_TYPES, KafkaChunk, KafkaDecoder
from streamgpu.connectors.kafka.formats.base import MessageFormat
from streamgpu.connectors.kafka.keys import MessageKey
from streamgpu.devices.base import DeviceStream
from streamgpu.devices.cpu import HOST
from streamgpu.formats.base import Decoded, Decoder, Rows, value_bytes
from streamgpu.formats.json.decoder import PADDING
from streamgpu.formats.messages import ABSENT, Messages
from streamgpu.formats.rejects import Rejects
from streamgpu.kernels.kernel import Kernel


class TombstoneDecoder(Decoder):
    """The decoder of Kafka chunks in which a tombstone is a row: its key's columns, its metadata, and else nulls."""

    def __init__(
        self, topic: str, format: MessageFormat, wanted: pa.Schema, metadata: dict[str, str], key: MessageKey
    ) -> None:
        key_fields = pa.schema(field for field in wanted if field.name in key.columns)
        self._keys = key.decoder(key_fields) if key_fields else None
        self._metadata = ({"key": "message key"} if key_fields else {}) | metadata
        needed = [(self._metadata[part], METADATA_TYPES[part]) for part in ("tombstone", "key")[: 1 + bool(key_fields)]]
        columns = pa.schema([*wanted, *(field for field in needed if field[0] not in wanted.names)])
        self._messages = KafkaDecoder(topic, format, columns, self._metadata)
        self._names = wanted.names
        self.name, self.on_device = f"{self._messages.name}, with tombstones", self._messages.on_device

    def kernels(self, on_gpu: bool) -> Sequence[Kernel]:
        return self._messages.kernels(on_gpu)

    def decode(self, chunk: KafkaChunk, stream: DeviceStream) -> Decoded:
        return self._with_tombstones(self._messages.decode(chunk, stream), stream)

    def _with_tombstones(self, decoded: Decoded, stream: DeviceStream) -> Decoded:
        batch, rest = decoded.batch, decoded.rest
        flags = to_arrow(batch.columns[self._metadata["tombstone"]], batch.rows, stream)
        decoded.batch = batch.select(self._names)
        decoded.rest = rest and (lambda: self._with_tombstones(rest(), stream))
        if not len(dead := np.flatnonzero(flags.to_numpy(zero_copy_only=False))):
            return decoded
        assert batch.keep is not None
        live = np.flatnonzero(stream.download_array(batch.keep, np.uint8)[: batch.rows])
        rejects = Rejects(batch.rows)
        if decoded.reasons is not None:
            rejects.add(decoded.bad_rows, decoded.reasons)
        skipped = decoded.skipped - len(dead)
        keys, dead = self._read_keys(batch, dead, rejects, stream)
        rejects.skip(np.setdiff1d(np.arange(batch.rows), np.concatenate([live, dead]), assume_unique=True))

        values = batch.select(name for name in self._names if name not in self._metadata.values()).to_arrow(stream)
        columns: dict[str, Column] = dict(decoded.batch.columns)
        for name, array in zip(values.schema.names, values.columns, strict=True):
            sources = np.full(batch.rows, -1)
            sources[live] = np.arange(len(live))
            if name in keys:
                array, sources[dead] = pa.concat_arrays([array, keys[name]]), len(live) + np.arange(len(dead))
            columns[name] = ArrowColumn(array.take(pa.array(sources, mask=sources < 0)))
        keep, bad_rows, reasons = rejects.result(stream)
        batch = Batch(batch.rows, columns, keep)
        return replace(decoded, batch=batch, skipped=skipped, bad_rows=bad_rows, reasons=reasons)

    def _read_keys(
        self, batch: Batch, dead: Rows, rejects: Rejects, stream: DeviceStream
    ) -> tuple[dict[str, pa.Array], Rows]:
        """Return the key's columns for those tombstones whose keys can be read, and which they are."""
        if self._keys is None:
            return {}, dead
        keys = to_arrow(batch.columns[self._metadata["key"]], batch.rows, stream).take(dead).cast(pa.large_binary())
        offsets, data = np.frombuffer(keys.buffers()[1], np.int64, len(keys) + 1), value_bytes(keys).to_pybytes()
        lengths = np.where(keys.is_null().to_numpy(zero_copy_only=False), ABSENT, np.diff(offsets))
        messages = Messages(pa.py_buffer(data + bytes(PADDING)), len(data), offsets[:-1].copy(), lengths)
        values = self._keys.decode(messages, HOST)
        if values.reasons is not None:
            rejects.add(dead[values.bad_rows], "a tombstone's key cannot be read: ", values.reasons)
        if values.batch.keep is not None:
            is_read = HOST.download_array(values.batch.keep, np.uint8)[: len(dead)] != 0
            rejects.add(dead[~is_read], "a tombstone has no key")
            dead = dead[is_read]
        read = values.batch.to_arrow(HOST)
        return dict(zip(read.schema.names, read.columns, strict=True)), dead
