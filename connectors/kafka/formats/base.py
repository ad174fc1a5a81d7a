"""What a format gives a spout and a sink, and what Avro and Protobuf share."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import pyarrow as pa

from streamgpu.connectors.kafka.formats.framing import FramedDecoder, Path, unframe
from streamgpu.connectors.kafka.formats.registry import RegisteredSchema, RegistryClient
from streamgpu.core.errors import ConnectorError
from streamgpu.formats.messages import (
    Authority,
    Encode,
    MessageDecoder,
    Messages,
    SchemaError,
    blaming,
    check_has_fields,
    count_values,
    joined,
    screen,
)

Sample = Callable[[], Sequence[bytes]]
"""Reads some of the topic's values, none of them empty. Raises NoSampleError if there are none."""

_USUAL_WRITERS = 16


class NoSampleError(ConnectorError):
    """The error for a topic that has no message to infer columns from."""


@dataclass
class MessageFormat(ABC):
    """The format of a topic's values. It can be pickled, and connects to nothing until it infers or is opened."""

    registry: RegistryClient | None
    subject: str
    given: Any
    """What `message_schema=` was, in a plain form."""

    kind: ClassVar[str | None] = None
    """What a registry calls it, if it can be framed."""
    maskable: ClassVar[bool] = True
    """False where a message's values have no names beside them, so that a secret cannot be found among them."""

    @abstractmethod
    def infer(self, sample: Sample) -> pa.Schema: ...

    def check_readable(self, schema: pa.Schema) -> None:
        """Raise TopologyError unless it can fill these columns."""
        self.decoder(schema)

    @abstractmethod
    def decoder(self, wanted: pa.Schema) -> MessageDecoder: ...

    @abstractmethod
    def encoder(self, schema: pa.Schema) -> Encode:
        """Return one of bare records, or raise TopologyError."""

    def register(self, schema: pa.Schema) -> bytes:
        """Return the header of a sink's messages."""
        return b""

    def open_encoder(self, schema: pa.Schema) -> Encode:
        encode = self.encoder(schema)
        head = b"" if self.registry is None else self.register(schema)
        return (lambda batch: joined(head, encode(batch))) if head else encode


class TypedFormat(MessageFormat):
    """A format whose records cannot be read without their writer's schema, as Avro's and Protobuf's cannot."""

    kind: ClassVar[str]
    maskable = False
    modules: ClassVar[tuple[str, ...]] = ()
    _declared: pa.Schema | None = None
    """The spout's whole schema."""
    _inferred_from: tuple[RegisteredSchema, Path] | None = None

    @staticmethod
    @abstractmethod
    def plain(given: Any) -> Any:
        """Check `message_schema=`, and return what is kept of it."""

    @abstractmethod
    def _writer(self, registered: RegisteredSchema | None, path: Path = ()) -> Any:
        """Parse a registered schema, or else the given one."""

    @abstractmethod
    def _columns(self, writer: Any, schema: pa.Schema | None = None) -> pa.DataType:
        """Return a writer's fields: all of them, or those that `schema` names, at any depth."""

    @abstractmethod
    def _decoder(self, writer: Any, wanted: pa.Schema, reader: Any, authority: Authority) -> MessageDecoder:
        """`reader` may be None. With a `writer` of None, return a decoder that is fit only to be explained."""

    def infer(self, sample: Sample) -> pa.Schema:
        if self.given is not None or self.registry is None:
            with blaming("message_schema="):
                return pa.schema(self._columns(self._writer(None)))
        latest = self.registry.latest()
        path: Path = ()
        if latest is None or self.kind == "PROTOBUF":
            latest, path = self._sampled(latest, sample)
        with blaming(f'The schema for "{self.subject}"'):
            if latest.kind != self.kind:
                raise SchemaError(f'is {latest.kind}, so the format must be "{latest.kind.lower()}"')
            self._inferred_from = latest, path
            return pa.schema(self._columns(self._writer(latest, path)))

    def _sampled(self, latest: RegisteredSchema | None, sample: Sample) -> tuple[RegisteredSchema, Path]:
        """Return the newest of the sample's usual schemas, and which message in it."""
        assert self.registry is not None
        try:
            messages = Messages.of(sample())
        except NoSampleError:
            if latest is None:
                raise
            return latest, (0,)
        groups = unframe(messages, self.kind == "PROTOBUF", screen(messages))[1]
        usual = Counter({writer: len(rows) for writer, rows in groups.items()}).most_common(_USUAL_WRITERS)
        for (number, path), _ in sorted(usual, key=lambda each: -each[0][0]):
            if (found := self.registry.by_id(number)) is not None:
                return found, path
        raise ConnectorError(
            f'No sampled message has the id of a registered schema for "{self.subject}". Pass schema=.'
        )

    def check_readable(self, schema: pa.Schema) -> None:
        self._declared = schema
        if self.registry is None:
            with blaming("message_schema="):
                check_has_fields(self._columns(self._writer(None), schema), schema)

    def decoder(self, wanted: pa.Schema) -> MessageDecoder:
        if self.registry is None:
            with blaming("message_schema="):
                return self._decoder(self._writer(None), wanted, None, Authority.HINT)

        def make(registered: RegisteredSchema, path: Path) -> MessageDecoder:
            writer = self._writer(registered, path)
            return self._decoder(writer, wanted, *self._reader(writer, self._declared or wanted))

        return FramedDecoder(self.registry, self.kind, wanted, self._decoder(None, wanted, None, Authority.HINT), make)

    def _reader(self, writer: Any, schema: pa.Schema) -> tuple[Any, Authority]:
        """Return the schema by which a writer's messages are read, or None if they need none.

        Where the user gave only columns, and the writer lacks some, it is the newest version that has the most of them.
        """
        if self.given is not None:
            return self._writer(None), Authority.GIVEN
        if self._inferred_from is not None:
            return self._writer(*self._inferred_from), Authority.INFERRED
        assert self.registry is not None
        best, most, whole = None, 0, count_values(pa.struct(schema))
        if count_values(self._columns(writer, schema)) < whole:
            for version in (each for each in self.registry.versions() if each.kind == self.kind):
                with suppress(SchemaError):  # It is reported for its own messages, if there are any.
                    reader = self._version_of(writer, version)
                    if (count := count_values(self._columns(reader, schema))) > most:
                        best, most = reader, count
                if most >= whole:
                    break
        return best, Authority.HINT

    def _version_of(self, writer: Any, version: RegisteredSchema) -> Any:
        """Return what stands for `writer` in another version of its subject. Raises SchemaError."""
        return self._writer(version)
