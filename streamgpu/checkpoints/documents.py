"""The JSON files of a store: a format number, a body, and a checksum of both."""

import json
import zlib
from collections.abc import Iterable
from typing import Any

from streamgpu.checkpoints.storage import Data, Storage
from streamgpu.core.errors import CheckpointError

FORMAT = 2

_HEAD = b'{"crc32":"%s",'
_HEAD_BYTES = len(_HEAD % b"00000000")


class DamagedFileError(Exception):
    """The error for a store's file that is not as it was written. The message names the file."""


def crc32(chunks: Iterable[Data], value: int = 0) -> int:
    for chunk in chunks:
        value = zlib.crc32(chunk, value)
    return value


def encode(body: dict[str, Any]) -> bytes:
    """The checksum comes first, and covers every byte after its own comma."""
    rest = json.dumps({"format": FORMAT} | body, separators=(",", ":")).encode()[1:] + b"\n"
    return _head(rest) + rest


def load(storage: Storage, name: str) -> dict[str, Any]:
    try:
        data = storage.get(name).to_pybytes()
    except FileNotFoundError:
        raise DamagedFileError(f"{name} is missing") from None
    whole = data[:_HEAD_BYTES] == _head(data[_HEAD_BYTES:])
    try:
        body: dict[str, Any] = json.loads(data)
        newer = body["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise DamagedFileError(f"{name} is cut short, or is not valid JSON with a format number") from None
    if newer:
        raise CheckpointError(
            f'{name} in "{storage.label}" is of format {body["format"]}{"" if whole else ", or is damaged"}. This '
            f"streamgpu reads formats up to {FORMAT}. Upgrade it, or give restore_from= a savepoint from before, "
            "with a new checkpoint folder."
        )
    if not whole:
        raise DamagedFileError(f"{name} fails its checksum")
    return body


def is_torn(storage: Storage, name: str) -> bool:
    """Whether the file is there, with only the start of its one line."""
    try:
        return not storage.get(name).to_pybytes().endswith(b"\n")
    except FileNotFoundError:
        return False


def _head(rest: bytes) -> bytes:
    return _HEAD % (b"%08x" % zlib.crc32(rest))
