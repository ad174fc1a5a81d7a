"""The formats that `format=` can name, and the check of a connector's arguments about its format.

A registered JSON Schema is not used to check or to read a record. Protobuf's library is imported only when it is used.
"""

import base64
import importlib.util
import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar

import pyarrow as pa

from streamgpu.columns.column import Kind, kind_of
from streamgpu.columns.types import plain_schema
from streamgpu.connectors.kafka.formats.base import MessageFormat, Sample, TypedFormat
from streamgpu.connectors.kafka.formats.debezium import DebeziumFormat
from streamgpu.connectors.kafka.formats.framing import HEADER_BYTES, FramedDecoder, Path, header
from streamgpu.connectors.kafka.formats.registry import RegisteredSchema, RegistryClient, SchemaRegistry
from streamgpu.connectors.kafka.settings import ClientSettings
from streamgpu.core.errors import ConnectorError, missing_extra, suggest
from streamgpu.core.location import mistake
from streamgpu.formats.avro import schema as avro
from streamgpu.formats.avro.decoder import AvroDecoder
from streamgpu.formats.avro.encoder import AvroEncoder, schema_for
from streamgpu.formats.avro.resolution import Reader
from streamgpu.formats.encoded import JsonMessageDecoder
from streamgpu.formats.ipc import IpcDecoder, encode_ipc, read_stream
from streamgpu.formats.json.decoder import check_schema
from streamgpu.formats.json.encoder import JsonEncoder
from streamgpu.formats.json.infer import infer_schema
from streamgpu.formats.messages import VALUE, Authority, Encode, MessageDecoder, RawDecoder, blaming, encode_raw
from streamgpu.formats.options import JsonStyle

if TYPE_CHECKING:
    from streamgpu.formats.protobuf.files import MessageType


class JsonFormat(MessageFormat):
    """Messages that each hold one JSON object."""

    kind = "JSON"
    style: JsonStyle = "default"
    _inferred = False

    def infer(self, sample: Sample) -> pa.Schema:
        values, self._inferred = sample(), True
        if self.registry is None and all(value[0] == 0 for value in values):
            raise ConnectorError("The topic's messages start with a schema's id. Give registry=, and their format=.")
        return infer_schema([value[HEADER_BYTES:] for value in values] if self.registry else values)

    def check_readable(self, schema: pa.Schema) -> None:
        check_schema(schema)

    def decoder(self, wanted: pa.Schema) -> MessageDecoder:
        bare = JsonMessageDecoder(wanted, self._inferred)
        return bare if self.registry is None else FramedDecoder(self.registry, "JSON", wanted, bare, lambda *_: bare)

    def encoder(self, schema: pa.Schema) -> Encode:
        encoder = JsonEncoder(schema, self.style)
        return lambda batch: encoder.encode(batch, newline=False)

    def register(self, schema: pa.Schema) -> bytes:
        assert self.registry is not None
        described = _json_schema(pa.struct(schema)) | {"type": "object", "title": self.subject}
        text = json.dumps({"$schema": "http://json-schema.org/draft-07/schema#", **described})
        return header(self.registry.register(self.subject, "JSON", text))


def _json_schema(type: pa.DataType) -> dict[str, Any]:
    """Objects are closed, since only then does a registry let one gain a property."""
    types = pa.types
    if types.is_struct(type):
        properties = {field.name: _json_schema(field.type) for field in type}
        return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}
    if types.is_list(type) or types.is_large_list(type) or types.is_fixed_size_list(type):
        return {"type": ["array", "null"], "items": _json_schema(type.value_type)}
    kinds = {
        "boolean": types.is_boolean(type),
        "integer": types.is_integer(type) or types.is_duration(type),
        "number": types.is_floating(type),
        "string": kind_of(type) is Kind.STRING or types.is_temporal(type),
    }
    return next(({"type": [name, "null"]} for name, matches in kinds.items() if matches), {})


class AvroFormat(TypedFormat):
    """Avro messages, bare or in a registry's framing."""

    kind = "AVRO"

    @staticmethod
    def plain(given: Any) -> str:
        avro.parse(text := avro.as_text(given))
        return text

    def _writer(self, registered: RegisteredSchema | None, path: Path = ()) -> avro.Type:
        if registered is not None:
            return avro.parse(registered.text, (text for _, text in registered.references))
        if self.given is None:
            raise mistake('format="avro" needs registry=, or the schema that bare messages have as message_schema=.')
        return avro.parse(self.given)

    def _columns(self, writer: Any, schema: pa.Schema | None = None) -> pa.DataType:
        return avro.columns_of(writer, schema)

    def _decoder(self, writer: Any, wanted: pa.Schema, reader: Any, authority: Authority) -> MessageDecoder:
        if writer is None:
            return AvroDecoder(avro.Type("record"), wanted)
        declared, read_as = self._declared or wanted, reader and Reader(reader, authority)
        return AvroDecoder(writer, wanted, declared=declared, reader=read_as, skip_empty=self.registry is None)

    def encoder(self, schema: pa.Schema) -> Encode:
        with blaming("Avro" if self.given is None else "message_schema="):
            text = self._text(schema) if self.registry is not None else None
            return AvroEncoder(avro.parse(text) if text else self._writer(None), schema).encode

    def register(self, schema: pa.Schema) -> bytes:
        assert self.registry is not None
        return header(self.registry.register(self.subject, self.kind, self._text(schema)))

    def _text(self, schema: pa.Schema) -> str:
        return str(self.given or json.dumps(schema_for(schema, self.subject)))


class ProtobufFormat(TypedFormat):
    """Protobuf messages, bare or in a registry's framing."""

    kind = "PROTOBUF"
    modules = "google.protobuf", "grpc_tools"

    @staticmethod
    def plain(given: Any) -> "MessageType":
        from streamgpu.formats.protobuf.files import MessageType

        return MessageType.of(given)

    def _writer(self, registered: RegisteredSchema | None, path: Path = ()) -> Any:
        from streamgpu.formats.protobuf.files import MessageType

        if registered is None:
            return self.given
        return MessageType.registered(registered.text, registered.references, path)

    def _version_of(self, writer: Any, version: RegisteredSchema) -> Any:
        return writer.in_version(version.text, version.references)

    def _columns(self, writer: Any, schema: pa.Schema | None = None) -> pa.DataType:
        from streamgpu.formats.protobuf.types import struct_type

        return struct_type(writer.load().DESCRIPTOR, None if schema is None else pa.struct(schema))

    def _decoder(self, writer: Any, wanted: pa.Schema, reader: Any, authority: Authority) -> MessageDecoder:
        from google.protobuf.empty_pb2 import Empty

        from streamgpu.formats.protobuf.decoder import ProtobufDecoder

        if writer is None:
            return ProtobufDecoder(self.plain(Empty), pa.schema([]))
        binding = authority is not Authority.HINT
        return ProtobufDecoder(writer, wanted, declared=self._declared, reader=reader, binding=binding)

    def encoder(self, schema: pa.Schema) -> Encode:
        from streamgpu.formats.protobuf.encoder import ProtobufEncoder

        if self.given is None:
            raise mistake("Writing Protobuf needs a message class as message_schema=, which fixes the fields' numbers.")
        with blaming("message_schema="):
            return ProtobufEncoder(self.given, schema).encode

    def register(self, schema: pa.Schema) -> bytes:
        from streamgpu.formats.protobuf.known import is_known

        assert self.registry is not None
        known: dict[str, dict[str, Any]] = {}

        def entry(file: Any) -> tuple[str, str, list[dict[str, Any]]]:
            references = [known[name] for name in file.dependency if name in known]
            return self.kind, base64.b64encode(file.SerializeToString()).decode(), references

        *imports, last = self.given.protos()
        for file in imports:
            if not is_known(file.name):
                known[file.name] = self.registry.reference(file.name, *entry(file))
        return header(self.registry.register(self.subject, *entry(last)), self.given.path)


class ArrowFormat(MessageFormat):
    """Messages that each hold an Arrow IPC stream of many rows."""

    maskable = False

    def infer(self, sample: Sample) -> pa.Schema:
        for value in reversed(sample()):
            with suppress(ValueError):
                return plain_schema(read_stream(value).schema)
        raise ConnectorError("No sampled message is an Arrow IPC stream. Check format=, or pass schema=.")

    def decoder(self, wanted: pa.Schema) -> MessageDecoder:
        return IpcDecoder(wanted)

    def encoder(self, schema: pa.Schema) -> Encode:
        return encode_ipc


class RawFormat(MessageFormat):
    """Messages as they are, in one binary column."""

    type: ClassVar[pa.DataType] = pa.binary()

    def infer(self, sample: Sample) -> pa.Schema:
        return pa.schema({VALUE: self.type})

    def check_readable(self, schema: pa.Schema) -> None:
        if schema.types != [self.type]:
            raise mistake(f"A message in this format is one {self.type} column, which schema= can only name.")

    def decoder(self, wanted: pa.Schema) -> MessageDecoder:
        return RawDecoder(wanted, text=self.type == pa.string())

    def encoder(self, schema: pa.Schema) -> Encode:
        if len(schema) != 1 or kind_of(schema[0].type) is not Kind.STRING:
            raise mistake(
                "A message in this format is one string or binary column, apart from the key, but the stream has "
                f"{', '.join(f'{field.name} ({field.type})' for field in schema)}. Pick it with select()."
            )
        return lambda batch: encode_raw(batch, schema[0].name)


class TextFormat(RawFormat):
    """Messages as UTF-8 text, in one string column."""

    type = pa.string()


_FORMATS: dict[str, type[MessageFormat]] = {
    "json": JsonFormat,
    "avro": AvroFormat,
    "protobuf": ProtobufFormat,
    "arrow": ArrowFormat,
    "raw": RawFormat,
    "text": TextFormat,
    "debezium": DebeziumFormat,
}


def make_format(settings: ClientSettings, name: str, registry: Any, subject: str | None, given: Any) -> MessageFormat:
    if not isinstance(name, str) or name not in _FORMATS:
        near = suggest(str(name), _FORMATS)
        raise mistake(f"format={name!r} is not a format for Kafka. {near}They are {', '.join(_FORMATS)}.")
    cls = _FORMATS[name]
    if registry is not None and cls.kind is None:
        raise mistake(f'format="{name}" has no use for registry=. "avro", "protobuf", "json" and "debezium" have.')
    if subject is not None and (registry is None or not isinstance(subject, str) or not subject):
        raise mistake("subject= must be a name, and needs registry=.")
    if given is not None and not issubclass(cls, TypedFormat):
        raise mistake('message_schema= is only for format="avro" and format="protobuf".')
    if issubclass(cls, TypedFormat):
        if not all(map(_is_installed, cls.modules)):
            raise mistake(missing_extra(f'format="{name}"', name))
        if given is None and registry is None and cls is ProtobufFormat:
            raise mistake('format="protobuf" needs registry=, or the messages\' class as message_schema=.')
        with blaming("message_schema="):
            given = None if given is None else cls.plain(given)
    if registry is not None and not isinstance(registry, SchemaRegistry):
        registry = SchemaRegistry(registry)
    subject = subject or f"{settings.topic}-value"
    return cls(None if registry is None else RegistryClient(registry, settings.retry_us, subject), subject, given)


def _is_installed(module: str) -> bool:
    with suppress(ModuleNotFoundError):
        return importlib.util.find_spec(module) is not None
    return False
