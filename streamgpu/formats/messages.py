"""The contract of a format whose records come as separate messages, as Kafka's values do.

The simplest such format is here too: messages as they are, in one column of bytes or of text.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.batch import Batch
from streamgpu.columns.column import ArrowColumn, Column
from streamgpu.columns.sizes import ceiling_bytes
from streamgpu.columns.types import leaves
from streamgpu.core.errors import DataError
from streamgpu.core.location import mistake
from streamgpu.devices.base import DeviceStream
from streamgpu.formats.base import MAX_RECORD_BYTES, Decoded, ListsTooLargeError, Rows
from streamgpu.formats.json.decoder import PADDING, gather
from streamgpu.formats.rejects import Rejects, cast_each
from streamgpu.kernels.kernel import Kernel

ABSENT = -1
"""The length of a message that is not to be decoded, such as a tombstone."""
VALUE = "value"
"""The name of the one column of messages that have no fields."""
NO_SHARED_FIELD = "has no field for any of the columns"
"""Why a writer's messages are rejected, where they would be rows of nothing but nulls and defaults."""

_LIST_CEILINGS = 4
"""How many times a batch's ceiling its lists may take, so that long lists of small numbers need no halving."""

Encode = Callable[[pa.RecordBatch], pa.Array]
"""Returns messages as a large_binary array."""


class SchemaError(ValueError):
    """The error for a writer's schema that is malformed, or does not suit the columns.

    Its text completes a sentence.
    """


class Authority(Enum):
    """How far a reader's schema binds the messages."""

    HINT = "hint"
    """The user gave only columns. The schema lends them its aliases and defaults, and refuses nothing."""
    INFERRED = "inferred"
    """The columns are the schema's. A later version may still gain a symbol or a null, which the columns can hold."""
    GIVEN = "given"
    """The user gave the schema, so all of its format's rules apply."""


@dataclass(frozen=True, slots=True)
class Messages:
    """A chunk of undecoded messages in one buffer, with each message's start and length."""

    data: pa.Buffer
    """Host memory that holds them in its first `size` bytes, and then has `PADDING` to spare."""
    size: int
    starts: Rows
    lengths: Rows
    room: int | None = None
    """The bytes that the elements of their lists may take, if the caller can come back with fewer messages."""

    @staticmethod
    def of(values: Sequence[bytes | None]) -> "Messages":
        lengths = np.array([ABSENT if value is None else len(value) for value in values], np.int64)
        sizes, data = np.maximum(lengths, 0), b"".join(filter(None, values))
        return Messages(pa.py_buffer(data + bytes(PADDING)), len(data), np.cumsum(sizes) - sizes, lengths)

    @staticmethod
    def of_array(array: pa.Array) -> "Messages":
        """Copy an array of bytes or text. A null is absent."""
        array = array.cast(pa.large_binary())
        _, offsets, data = array.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
        padded = pa.py_buffer(b"".join((data[bounds[0] : bounds[-1]] if data else b"", bytes(PADDING))))
        lengths = np.where(array.is_null().to_numpy(zero_copy_only=False), ABSENT, np.diff(bounds))
        return Messages(padded, padded.size - PADDING, bounds[:-1] - bounds[0], lengths)

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, rows: Rows) -> "Messages":
        return replace(self, starts=self.starts[rows], lengths=self.lengths[rows])

    def without_empty(self) -> "Messages":
        return replace(self, lengths=np.where(self.lengths == 0, ABSENT, self.lengths))

    def payloads(self, rows: Rows) -> pa.Array:
        return gather(self.data, self.starts[rows], np.maximum(self.lengths[rows], 0))


@dataclass(slots=True)
class Values:
    """The result of decoding `Messages`: the rows, and which of them were rejected."""

    batch: Batch
    """A row for each message, but see `parents`. Those of absent and bad ones are not kept."""
    skipped: int
    bad_rows: Rows
    """In ascending order."""
    reasons: pa.Array | None
    parents: Rows | None = None
    """The message of each row, where one message may have many."""
    rest: Callable[[], "Values"] | None = None
    """Decodes the rows that follow, if they were too many for one batch. Each such part has `parents`."""

    @staticmethod
    def of(columns: dict[str, Column], rejects: Rejects, stream: DeviceStream) -> "Values":
        keep, bad_rows, reasons = rejects.result(stream)
        return Values(Batch(len(rejects.good), columns, keep), rejects.skipped, bad_rows, reasons)

    def kept_rows(self, stream: DeviceStream) -> Rows:
        rows, keep = self.batch.rows, self.batch.keep
        return np.arange(rows) if keep is None else np.flatnonzero(stream.download_array(keep, np.uint8)[:rows])

    def as_chunk(
        self,
        records: int,
        payloads: Callable[[Rows], pa.Array],
        origins: Callable[[Rows, int], pa.Array],
        maskable: bool,
    ) -> Decoded:
        return Decoded(self.batch, records, payloads, origins, 0, self.skipped, self.bad_rows, self.reasons, maskable)


class MessageDecoder(ABC):
    """One task's decoder of a message format. Making one is cheap, and connects to nothing."""

    name: str
    """For `explain`: "Avro"."""
    on_device = False

    def kernels(self, on_gpu: bool) -> Sequence[Kernel]:
        return ()

    @abstractmethod
    def decode(self, messages: Messages, stream: DeviceStream) -> Values:
        """A bad message never raises."""


def list_room(stream: DeviceStream) -> int:
    """Return the bytes that the elements of lists may take in a batch of several records."""
    return _LIST_CEILINGS * ceiling_bytes(stream)


def decode_in_parts(decoder: MessageDecoder, messages: Messages, stream: DeviceStream) -> Values:
    """Decode the messages, halving them while their lists would be too large. An element may take no byte of input."""
    room = list_room(stream)

    def decode_first(runs: list[Rows]) -> Values:
        rows, *later = runs
        while True:
            try:
                values = decoder.decode(replace(messages.take(rows), room=room if len(rows) > 1 else None), stream)
            except ListsTooLargeError:
                rows, later = rows[: len(rows) // 2], [rows[len(rows) // 2 :], *later]
            else:
                return replace(values, parents=rows, rest=partial(decode_first, later) if later else None)

    try:
        return decoder.decode(replace(messages, room=room if len(messages) > 1 else None), stream)
    except ListsTooLargeError:
        return decode_first(np.array_split(np.arange(len(messages)), 2))


def screen(messages: Messages) -> Rejects:
    """Begin a chunk's rejects: the absent are skipped, and the overlong are bad."""
    rejects = Rejects(len(messages))
    rejects.skip(np.flatnonzero(messages.lengths < 0))
    rejects.add(np.flatnonzero(messages.lengths > MAX_RECORD_BYTES), f"the record is over {MAX_RECORD_BYTES} bytes")
    return rejects


def spread(array: pa.Array, rows: Rows, count: int) -> pa.Array:
    """Return `count` values: those of `array` at `rows`, and nulls elsewhere."""
    if len(rows) == count:
        return array
    sources = np.full(count, -1)
    sources[rows] = np.arange(len(rows))
    return array.take(pa.array(sources, mask=sources < 0))


def joined(*parts: pa.Array | bytes) -> pa.Array:
    """Concatenate large_binary arrays and constants, row by row."""
    typed = [pa.scalar(part, pa.large_binary()) if isinstance(part, bytes) else part for part in (*parts, b"")]
    return pc.binary_join_element_wise(*typed)


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turn a SchemaError into a TopologyError that names `what`."""
    try:
        yield
    except SchemaError as error:
        raise mistake(f"{what} {error}.") from None


def check_has_fields(written: pa.StructType, schema: pa.Schema) -> None:
    for name in schema.names:
        if name not in written.names:
            raise SchemaError(f'has no field for column "{name}"')


def count_values(type: pa.DataType) -> int:
    """Return how many fields, at any depth, hold values. It tells which of two versions has more of some columns."""
    return sum(not pa.types.is_struct(leaf) for leaf in leaves(type))


class RawDecoder(MessageDecoder):
    """The decoder that gives each message as it is, in one column of bytes or text."""

    def __init__(self, wanted: pa.Schema, text: bool) -> None:
        self.name = "text" if text else "raw bytes"
        self._wanted, self._text = wanted, text

    def decode(self, messages: Messages, stream: DeviceStream) -> Values:
        rejects = screen(messages.without_empty())
        array = messages.payloads(np.arange(len(messages)))
        if self._text:
            array, bad = cast_each(array, pa.string())
            rejects.add(bad, "the message is not UTF-8")
        columns: dict[str, Column] = {field.name: ArrowColumn(array.cast(field.type)) for field in self._wanted}
        return Values.of(columns, rejects, stream)


def encode_raw(batch: pa.RecordBatch, name: str) -> pa.Array:
    if batch[name].null_count:
        raise DataError(f'column "{name}" has a null, which cannot be a message. Filter such rows out, or fill them.')
    return batch[name].cast(pa.large_binary())
