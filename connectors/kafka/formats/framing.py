"""Confluent's framing: a zero byte, a schema's id in four bytes, for Protobuf some indexes, then the record."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from streamgpu.connectors.kafka.formats.registry import RegisteredSchema, RegistryClient
from streamgpu.devices.base import DeviceStream
from streamgpu.formats.base import Rows
from streamgpu.formats.messages import ABSENT, MessageDecoder, Messages, SchemaError, Values, screen
from streamgpu.formats.mixed import decode_by_writer
from streamgpu.formats.rejects import Rejects
from streamgpu.kernels.kernel import Kernel

HEADER_BYTES = 5
LAG_SECONDS = 1.0
"""How long a replica of the registry is given to learn of a new id, before that is taken to be unknown."""
_MAX_REMEMBERED = 256
_MAX_INDEX_BYTES = 64

Path = tuple[int, ...]
Writer = tuple[int, Path]
"""A schema's id and, for Protobuf, which of its messages."""


def header(number: int, path: Path = ()) -> bytes:
    indexes = bytearray()
    for value in [0] if path == (0,) else [len(path), *path] if path else []:
        value <<= 1
        while value > 0x7F:
            indexes.append(value & 0x7F | 0x80)
            value >>= 7
        indexes.append(value)
    return b"\0" + number.to_bytes(4, "big") + indexes


def unframe(messages: Messages, indexed: bool, rejects: Rejects) -> tuple[Messages, dict[Writer, Rows]]:
    """Return the bare records, and the good rows of each writer."""
    words = np.ndarray(messages.size + 1, ">i8", messages.data, strides=(1,))[messages.starts]
    numbers = words >> 24
    unframed = (numbers >> 31 != 0) | (messages.lengths < HEADER_BYTES + indexed)
    rejects.add(np.flatnonzero(unframed & rejects.good), "the message does not start with a zero and a schema's id")
    skips, kinds = np.full(len(messages), HEADER_BYTES + indexed), np.zeros(len(messages), np.int64)
    paths: dict[Path, int] = {(0,) if indexed else (): 0}
    if indexed:
        data, damaged = memoryview(messages.data).cast("B"), []
        for row in np.flatnonzero(rejects.good & (words >> 16 & 0xFF != 0)).tolist():
            start, length = messages.starts[row], min(messages.lengths[row], _MAX_INDEX_BYTES)
            if (found := _read_path(bytes(data[start + HEADER_BYTES : start + length]))) is None:
                damaged.append(row)
            else:
                kinds[row], skips[row] = paths.setdefault(found[0], len(paths)), HEADER_BYTES + found[1]
        rejects.add(np.array(damaged, np.int64), "the message has damaged Protobuf indexes")
    lengths = np.where(rejects.good, messages.lengths - skips, ABSENT)
    bare = replace(messages, starts=messages.starts + np.where(rejects.good, skips, 0), lengths=lengths)

    rows = np.flatnonzero(rejects.good)
    keys = (kinds << 32 | numbers)[rows]
    groups = [rows] if len(rows) else []
    if (keys != keys[:1]).any():
        order = np.argsort(keys, kind="stable")
        groups = np.split(rows[order], np.flatnonzero(np.diff(keys[order])) + 1)
    by_kind = list(paths)
    return bare, {(int(numbers[group[0]]), by_kind[kinds[group[0]]]): group for group in groups}


def _read_path(data: bytes) -> tuple[Path, int] | None:
    """Return the indexes, which are zigzag varints after their count, and how many bytes they take."""
    values: list[int] = []
    bits = shift = 0
    for at, byte in enumerate(data):
        bits, shift = bits | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            if bits & 1:
                return None
            values.append(bits >> 1)
            bits = shift = 0
            if len(values) > values[0]:
                return tuple(values[1:]) or (0,), at + 1
    return None


class FramedDecoder(MessageDecoder):
    """The decoder of framed messages. It reads each by its own writer's schema, so versions may mix in any order."""

    def __init__(
        self,
        registry: RegistryClient,
        kind: str,
        wanted: pa.Schema,
        like: MessageDecoder,
        make: Callable[[RegisteredSchema, Path], MessageDecoder],
    ) -> None:
        """`like` stands for those that `make` will return, in what `explain` shows."""
        self.name, self.on_device = f"{like.name} by registered schemas", like.on_device
        self._registry, self._kind, self._wanted, self._like, self._make = registry, kind, wanted, like, make
        self._decoder = functools.lru_cache(_MAX_REMEMBERED)(self._decoder_for)
        self._unknown: set[int] = set()

    def kernels(self, on_gpu: bool) -> Sequence[Kernel]:
        return self._like.kernels(on_gpu)

    def decode(self, messages: Messages, stream: DeviceStream) -> Values:
        rejects = screen(messages.without_empty())
        bare, groups = unframe(messages, self._kind == "PROTOBUF", rejects)
        schemas = self._look_up({number for number, _ in groups})
        parts: list[tuple[Rows, MessageDecoder]] = []
        for (number, path), rows in groups.items():
            schema = schemas[number]
            decoder = "is not in the registry" if schema is None else self._decoder(schema, path)
            if isinstance(decoder, str):
                rejects.add(rows, f"the schema with id {number} {decoder}")
            else:
                parts.append((rows, decoder))
        if_blank = "the message has nothing after its schema's id" if self._kind == "JSON" else None
        return decode_by_writer(bare, parts, self._wanted, rejects, stream, if_blank)

    def _look_up(self, numbers: set[int]) -> dict[int, RegisteredSchema | None]:
        schemas = {number: self._registry.by_id(number) for number in numbers}
        if new := {number for number, schema in schemas.items() if schema is None} - self._unknown:
            time.sleep(LAG_SECONDS)
            schemas |= {number: self._registry.by_id(number) for number in new}
            self._unknown = new | (self._unknown if len(self._unknown) < _MAX_REMEMBERED else set())
        return schemas

    def _decoder_for(self, schema: RegisteredSchema, path: Path) -> MessageDecoder | str:
        if schema.kind != self._kind:
            return f"is {schema.kind}, not {self._kind}"
        try:
            return self._make(schema, path)
        except SchemaError as error:
            return str(error)
