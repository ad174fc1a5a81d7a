"""Tells cheaply whether a file still starts with the bytes that were read from it."""

import zlib
from typing import NamedTuple

from streamgpu.connectors.files.content import Content, File, PlainContent

_BLOCKS = 16
_BLOCK_BYTES = 4 << 10


class Mark(NamedTuple):
    """A digest of the first `size` bytes: all of them up to 64 KiB, or else blocks from the first to the last.

    Checkpoints hold marks, so what is digested must never change.
    """

    size: int
    digest: int

    @staticmethod
    def of(file: File, size: int) -> "Mark":
        return Mark(size, _digest(PlainContent(file), size))

    @staticmethod
    def of_bytes(data: bytes) -> "Mark":
        assert len(data) <= _BLOCKS * _BLOCK_BYTES
        return Mark(len(data), zlib.crc32(data))

    def fits(self, file: File) -> bool:
        return file.size >= self.size and self.fits_text(PlainContent(file))

    def fits_text(self, content: Content) -> bool:
        """`content` is at its start, and is moved on."""
        return _digest(content, self.size) == self.digest


def _digest(content: Content, size: int) -> int:
    if size <= _BLOCKS * _BLOCK_BYTES:
        return zlib.crc32(content.peek(size))
    digest = 0
    for block in range(_BLOCKS):
        content.skip((size - _BLOCK_BYTES) * block // (_BLOCKS - 1) - content.offset)
        digest = zlib.crc32(content.peek(_BLOCK_BYTES), digest)
    return digest
