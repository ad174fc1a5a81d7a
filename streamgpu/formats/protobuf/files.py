"""A Protobuf message type as plain bytes, which can be pickled and registered, and the class that is made from them."""

import base64
import binascii
import functools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from streamgpu.formats.messages import SchemaError
from streamgpu.formats.protobuf.known import find_known, is_known

_COMMENT = re.compile(r"""("(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')|//[^\n]*|/\*.*?(?:\*/|\Z)""", re.DOTALL)
_IMPORT = re.compile(r"""\bimport\s+(?:public\s+|weak\s+)?["']([^"']+)["']""")
_COMPILE_SECONDS = 60

Files = dict[str, Any]
"""FileDescriptorProtos by name, each after those that it imports."""


@dataclass(frozen=True)
class MessageType:
    """A Protobuf message type as serialised file descriptors, which can be pickled and registered."""

    files: tuple[bytes, ...]
    """Each after those that it imports. The message is in the last."""
    path: tuple[int, ...]
    """Its index among that file's messages, and then among those nested in each."""

    @staticmethod
    def of(cls: Any) -> "MessageType":
        descriptor = getattr(cls, "DESCRIPTOR", None)
        if not (isinstance(cls, type) and issubclass(cls, message.Message)) or descriptor is None:
            raise SchemaError("must be a message class that protoc made, such as bids_pb2.Bid")
        files: Files = {}
        _add_loaded(descriptor.file, files)
        path, siblings = [], files[descriptor.file.name].message_type
        for name in descriptor.full_name.removeprefix(descriptor.file.package).lstrip(".").split("."):
            path.append([each.name for each in siblings].index(name))
            siblings = siblings[path[-1]].nested_type
        return MessageType(tuple(file.SerializeToString() for file in files.values()), tuple(path))

    @staticmethod
    def registered(text: str, references: Iterable[tuple[str, str]], indexes: Sequence[int]) -> "MessageType":
        """Return the message that a registry's framing names by `indexes`.

        Confluent counts nested messages as the schema lists them: a descriptor lists a type for each map, and text
        does not. Some clients count the other way, which is taken where the first way names no message.
        """
        files = compile_files((*references, ("registered.proto", text)))
        messages, listed = descriptor_pb2.FileDescriptorProto.FromString(files[-1]).message_type, _is_descriptor(text)
        if (path := _locate(messages, indexes, listed) or _locate(messages, indexes, not listed)) is None:
            raise SchemaError(f"has no message at the indexes {list(indexes)}")
        return MessageType(files, path)

    def in_version(self, text: str, references: Iterable[tuple[str, str]]) -> "MessageType":
        """Return the message of the same name in another registered schema."""
        files = compile_files((*references, ("registered.proto", text)))
        ours, theirs = self.protos()[-1].message_type, MessageType(files, ()).protos()[-1].message_type
        path = []
        for index in self.path:
            if (name := ours[index].name) not in (names := [each.name for each in theirs]):
                raise SchemaError(f'has no message "{name}"')
            path.append(names.index(name))
            ours, theirs = ours[index].nested_type, theirs[path[-1]].nested_type
        return MessageType(files, tuple(path))

    def load(self) -> Any:
        """Return its class, in a pool of its own, since versions of a schema share their names."""
        pool = descriptor_pool.DescriptorPool()
        try:
            for each in self.files:
                pool.AddSerializedFile(each)
        except TypeError as error:
            raise SchemaError(f"is not a Protobuf schema ({error})") from None
        last = self.protos()[-1]
        names, siblings = [last.package], last.message_type
        for index in self.path:
            names.append(siblings[index].name)
            siblings = siblings[index].nested_type
        return message_factory.GetMessageClass(pool.FindMessageTypeByName(".".join(filter(None, names))))

    def protos(self) -> list[Any]:
        return [descriptor_pb2.FileDescriptorProto.FromString(each) for each in self.files]


@functools.lru_cache(maxsize=64)
def compile_files(sources: tuple[tuple[str, str], ...]) -> tuple[bytes, ...]:
    """Each source is a name and a registry's text: a .proto file, or a descriptor in base64. Imports come first."""
    files: Files = {}
    for name, text in sources:
        if name in files:
            continue
        if _is_descriptor(text):
            try:
                file = descriptor_pb2.FileDescriptorProto.FromString(base64.b64decode(text))
            except (binascii.Error, message.DecodeError) as error:
                raise SchemaError(f"is not a Protobuf schema ({error})") from None
            _add_known(file.dependency, files)
        else:
            _add_known(_IMPORT.findall(_COMMENT.sub(r"\1", text)), files)
            file = _run_protoc(text, files)
        file.name = name
        files[name] = file
    return tuple(file.SerializeToString() for file in files.values())


def _add_loaded(descriptor: Any, files: Files) -> None:
    if descriptor.name not in files:
        for dependency in descriptor.dependencies:
            _add_loaded(dependency, files)
        files[descriptor.name] = descriptor_pb2.FileDescriptorProto.FromString(descriptor.serialized_pb)


def _add_known(names: Iterable[str], files: Files) -> None:
    for name in (name for name in names if is_known(name) and name not in files):
        if isinstance(found := find_known(name), str):
            for file in map(descriptor_pb2.FileDescriptorProto.FromString, compile_files(((name, found),))):
                files.setdefault(file.name, file)
        else:
            _add_loaded(found, files)


def _is_descriptor(text: str) -> bool:
    """A .proto file has spaces or semicolons, which base64 has not."""
    return bool(re.fullmatch(r"[A-Za-z0-9+/]+=*", text))


def _locate(siblings: Any, indexes: Sequence[int], counts_maps: bool) -> tuple[int, ...] | None:
    """Return the path that `indexes` mean, if the entry types that protoc makes for maps are counted or are not."""
    path = []
    for index in indexes:
        places = [place for place, each in enumerate(siblings) if counts_maps or not each.options.map_entry]
        if index >= len(places) or siblings[places[index]].options.map_entry:
            return None
        path.append(places[index])
        siblings = siblings[places[index]].nested_type
    return tuple(path)


def _run_protoc(text: str, imports: Files) -> Any:
    """In a process of its own, since it reports only on stderr. No name from the registry becomes a path."""
    with tempfile.TemporaryDirectory(prefix="streamgpu-protoc-") as folder:
        known = descriptor_pb2.FileDescriptorSet(file=imports.values())
        Path(folder, "in").write_bytes(known.SerializeToString())
        Path(folder, "registered.proto").write_text(text, errors="replace")
        script = "import sys; from grpc_tools import protoc; sys.exit(protoc.main(sys.argv))"
        arguments = ["--descriptor_set_in=in", "--proto_path=.", "--descriptor_set_out=out", "registered.proto"]
        command = [sys.executable, "-c", script, *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace", timeout=_COMPILE_SECONDS)
        if done.returncode:
            raise SchemaError(f"does not compile ({' '.join(done.stderr.split())[-300:]})")
        return descriptor_pb2.FileDescriptorSet.FromString(Path(folder, "out").read_bytes()).file[0]
