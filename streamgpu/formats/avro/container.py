"""The framing of an Avro object container file: a header, and then blocks of records between copies of a marker."""

import bz2
import lzma
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamgpu.devices.cpu import HOST
from streamgpu.formats.avro.read import CUT_SHORT, read_long
from streamgpu.formats.base import Rows
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, below, load8

MAX_HEADER_BYTES = 16 << 20
MAX_BLOCK_BYTES = 256 << 20
"""As stored, and also once decompressed."""

START, SIZE, COUNT, END = range(4)
"""The words that describe a block: where its data is, how many records it claims, and where its marker ends."""
_BLOCK_WORDS = 4
_MOST_BLOCKS = 1 << 14
_FOUND, _FAULT, _NEEDED = range(3)
_BAD_LENGTH, _TOO_LARGE, _NO_MARKER = 1, 2, 3
_FAULTS = {
    _BAD_LENGTH: "has a count or a size that cannot be one",
    _TOO_LARGE: f"claims more than the limit of {MAX_BLOCK_BYTES >> 20} MiB",
    _NO_MARKER: "is not followed by the file's sync marker",
}
_MAGIC = b"Obj\x01"
_MARKER_BYTES = 16
_LONGEST_VARINT = 10
_CHECKSUM_BYTES = 4
_STEP_BYTES = 1 << 20


class ContainerError(ValueError):
    """The error for a header or a block that is damaged. Its text completes a sentence."""


class ContainerHeader(NamedTuple):
    """What a container file says of itself."""

    schema: str
    codec: str
    marker: bytes
    size: int


class _HeaderCursor:
    """A place in the bytes of a header. It raises EOFError at their end."""

    def __init__(self, data: bytes | bytearray) -> None:
        self._data, self.at = data, 0

    def take(self, count: int) -> bytes:
        if not 0 <= count <= MAX_HEADER_BYTES - self.at:
            raise ContainerError(f"its header is damaged, or is over the limit of {MAX_HEADER_BYTES >> 20} MiB")
        if self.at + count > len(self._data):
            raise EOFError
        self.at += count
        return bytes(self._data[self.at - count : self.at])

    def long(self) -> int:
        bits = 0
        for shift in range(0, 7 * _LONGEST_VARINT, 7):
            (byte,) = self.take(1)
            bits |= (byte & 0x7F) << shift
            if byte < 0x80:
                return bits >> 1 ^ -(bits & 1)
        raise ContainerError("its header is damaged")


def read_header(data: bytes | bytearray) -> ContainerHeader | None:
    """Return None if `data` ends within the header."""
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise ContainerError("it does not start as an object container file does")
    cursor, metadata = _HeaderCursor(data), {}
    try:
        cursor.take(len(_MAGIC))
        while count := cursor.long():
            if count < 0:  # The size of these entries follows.
                cursor.long()
            for _ in range(abs(count)):
                key = cursor.take(cursor.long())
                metadata[key] = cursor.take(cursor.long())
        marker = cursor.take(_MARKER_BYTES)
        schema, codec = metadata[b"avro.schema"].decode(), metadata.get(b"avro.codec", b"null").decode()
    except EOFError:
        return None
    except (KeyError, UnicodeDecodeError):
        raise ContainerError("its header has no schema that can be read") from None
    if codec not in _CODECS:
        raise ContainerError(f'its codec, "{codec:.40}", is none of {", ".join(_CODECS)}')
    return ContainerHeader(schema, codec, marker, cursor.at)


@kernel
def index_avro_blocks(data: Bytes, size: int, marker: Longs, blocks: Longs, room: int, result: Longs) -> None:
    """Serial, for the host. Describe the whole blocks, and say what stopped it: a fault, or a need for more bytes."""
    at = found = fault = needed = 0
    while found < room and at < size and fault == 0 and needed == 0:
        count, start, problem = read_long(data, at, size)
        length = 0
        if problem == 0:
            length, start, problem = read_long(data, start, size)
        end = start + length + _MARKER_BYTES
        if problem == CUT_SHORT:
            needed = at + 2 * _LONGEST_VARINT + _MARKER_BYTES
        elif problem != 0 or count < 0 or length < 0:
            fault = _BAD_LENGTH
        elif below(MAX_BLOCK_BYTES, length):
            fault = _TOO_LARGE
        elif end > size:
            needed = end
        elif load8(data, end - 16) != marker[0] or load8(data, end - 8) != marker[1]:
            fault = _NO_MARKER
        else:
            first = _BLOCK_WORDS * found
            blocks[first + START], blocks[first + SIZE] = start, length
            blocks[first + COUNT], blocks[first + END] = count, end
            at, found = end, found + 1
    result[_FOUND], result[_FAULT], result[_NEEDED] = found, fault, needed


def find_blocks(data: pa.Buffer, marker: bytes) -> tuple[Rows, int]:
    """Return a row of words for each whole block that `data` starts with. With none, also how many bytes one needs."""
    room = min(data.size // _MARKER_BYTES + 1, _MOST_BLOCKS)
    blocks, result = np.empty(room * _BLOCK_WORDS, np.int64), np.zeros(3, np.int64)
    words = HOST.upload(np.frombuffer(marker, np.int64).copy())
    HOST.launch(index_avro_blocks, 1, data, data.size, words, pa.py_buffer(blocks), room, pa.py_buffer(result))
    if result[_FAULT] and not result[_FOUND]:  # The blocks before a damaged one are read first.
        raise ContainerError(_FAULTS[int(result[_FAULT])])
    return blocks.reshape(room, _BLOCK_WORDS)[: result[_FOUND]].copy(), int(result[_NEEDED])


def decompress(codec: str, block: memoryview) -> bytes | memoryview:
    try:
        plain = _CODECS[codec](block)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowInvalid):
        raise ContainerError(f"its {codec} data is damaged") from None
    _check_size(len(plain))
    return plain


def _check_size(size: int) -> None:
    if size > MAX_BLOCK_BYTES:
        raise ContainerError(f"it is over the limit of {MAX_BLOCK_BYTES >> 20} MiB once decompressed")


def _inflate(
    decompressor: "zlib._Decompress | bz2.BZ2Decompressor | lzma.LZMADecompressor", block: memoryview
) -> bytes:
    plain = decompressor.decompress(block, MAX_BLOCK_BYTES + 1)
    if not decompressor.eof and len(plain) <= MAX_BLOCK_BYTES:
        raise EOFError
    return plain


def _unsnap(block: memoryview) -> bytes:
    """Snappy's data starts with its plain size, and Avro puts a checksum after it."""
    size = 0
    for place, byte in enumerate(block[:5]):
        size |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            break
    _check_size(size)
    plain: bytes = pa.decompress(block[:-_CHECKSUM_BYTES], size, "snappy", asbytes=True)
    if zlib.crc32(plain) != int.from_bytes(block[-_CHECKSUM_BYTES:]):
        raise ContainerError("its checksum is wrong")
    return plain


def _unzstd(block: memoryview) -> bytes:
    """Java's frames do not state their size."""
    parts, size = [], 0
    with pa.CompressedInputStream(pa.BufferReader(block), "zstd") as stream:
        while size <= MAX_BLOCK_BYTES and (part := stream.read_buffer(_STEP_BYTES)).size:
            parts.append(part)
            size += part.size
    return b"".join(parts)


_CODECS: dict[str, Callable[[memoryview], bytes | memoryview]] = {
    "null": lambda block: block,
    "deflate": lambda block: _inflate(zlib.decompressobj(-zlib.MAX_WBITS), block),
    "snappy": _unsnap,
    "zstandard": _unzstd,
    "bzip2": lambda block: _inflate(bz2.BZ2Decompressor(), block),
    "xz": lambda block: _inflate(lzma.LZMADecompressor(), block),
}
