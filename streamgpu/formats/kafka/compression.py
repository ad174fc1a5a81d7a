"""Compresses a batch, and decompresses all of a chunk's batches of one codec in one call, however many they are.

A kernel joins their payloads. Frames of gzip, lz4 and zstd make a valid stream when joined. So do snappy's blocks,
once their lengths are replaced by the sum, since they refer to earlier bytes only by distance. The batches' records
then follow each other in the output, and their counts tell them apart.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.devices.cpu import HOST
from streamgpu.formats.kafka.layout import (
    CODEC_BITS,
    GZIP,
    HEADER_BYTES,
    LZ4,
    MORE,
    SNAPPY,
    ZSTD,
    BatchError,
    OversizeError,
    batch_attributes,
    batch_size,
    read_int,
    read_little,
    read_unsigned,
)
from streamgpu.formats.kafka.table import ADDRESS, COLUMNS, RECORDS, SIZE
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, below, bytes_at, copy_bytes, signed

MAX_PLAIN_BYTES = 128 << 20
"""What a chunk may decompress to. Chunks are cut to stay within it, so only a single batch can be refused."""

CODEC_NUMBERS = {"gzip": GZIP, "snappy": SNAPPY, "lz4": LZ4, "zstd": ZSTD}
_NAMES = {number: name for name, number in CODEC_NUMBERS.items()}
_GZIP_LEVEL = 6  # As Java's producer. Arrow's own default is 9, which is several times slower.
_LZ4_FRAME = bytes.fromhex("04224d18604082")  # The magic number; independent blocks; of 64 KiB; a checksum of that.
_LZ4_BLOCK_BYTES, _LZ4_STORED = 64 << 10, 1 << 31
_READ_BYTES = 2 << 20

SNAPPY_MAX_EXPANSION = 22
LZ4_MAX_EXPANSION = 255
SNAPPY_LENGTH_BYTES = 5
XERIAL_MAGIC = signed(int.from_bytes(b"\x82SNAPPY\0"))
XERIAL_HEADER_BYTES = 16
ZSTD_MAX_BLOCK_BYTES = 128 << 10
ZSTD_REPEAT_BLOCK = 1


def compress(records: pa.Buffer, codec: int) -> bytes:
    """An lz4 frame is put together here, since Arrow's has blocks that refer to each other, which a broker refuses."""
    if codec != LZ4:
        whole: bytes = pa.Codec(_NAMES[codec], _GZIP_LEVEL if codec == GZIP else None).compress(records, asbytes=True)
        return whole
    parts, lz4 = [_LZ4_FRAME], pa.Codec("lz4_raw")
    for at in range(0, records.size, _LZ4_BLOCK_BYTES):
        plain = records[at : at + _LZ4_BLOCK_BYTES]
        packed = lz4.compress(plain)
        block, flag = (packed, 0) if packed.size < plain.size else (plain, _LZ4_STORED)
        parts += [(block.size | flag).to_bytes(4, "little"), block]
    return b"".join([*parts, bytes(4)])


def _zstd_bound(data: Bytes, at: int, end: int) -> int:
    """Count the blocks of each frame (RFC 8878), since Java's frames do not state their size."""
    blocks = 0
    while at + 5 <= end:
        flags = data[at + 4]
        single_segment, has_checksum = flags >> 5 & 1, flags >> 2 & 1
        dictionary_bytes = 1 << (flags & 3) >> 1
        size_bytes = 1 << (flags >> 6) if flags >> 6 else single_segment
        at += 6 - single_segment + dictionary_bytes + size_bytes
        last = 0
        while last == 0 and at + 3 <= end:
            header = read_little(data, at, 3)
            last = header & 1
            at += 3 + (1 if header >> 1 & 3 == ZSTD_REPEAT_BLOCK else header >> 3)
            blocks += 1
        at += 4 * has_checksum
    return blocks * ZSTD_MAX_BLOCK_BYTES


def plain_size_bound(batch: Bytes) -> int:
    """In a kernel: the most that an honest batch decompresses to. `decompress` does not rely on it."""
    codec, end = batch_attributes(batch) & CODEC_BITS, batch_size(batch)
    if codec == GZIP:
        return read_little(batch, end - 4, 4)
    if codec == ZSTD:
        return _zstd_bound(batch, HEADER_BYTES, end)
    return end * (SNAPPY_MAX_EXPANSION if codec == SNAPPY else LZ4_MAX_EXPANSION)


def _join_snappy(batch: Bytes, out: Bytes, to: int) -> tuple[int, int]:
    """Append the blocks less their lengths. Return the new end of `out`, or -1, and the sum of the lengths."""
    at, end, plain = HEADER_BYTES, batch_size(batch), 0
    framed = end - at >= XERIAL_HEADER_BYTES and read_int(batch, at, 8) == XERIAL_MAGIC
    if framed:
        at += XERIAL_HEADER_BYTES
    while at < end:
        block_end = end
        if framed:
            if end - at < 4:
                return -1, 0
            block_end = at + 4 + read_int(batch, at, 4)
            at += 4
        length, at = read_unsigned(batch, at, min(block_end, end))
        if block_end > end or at > block_end or not below(length, 1 << 32):
            return -1, 0
        copy_bytes(out, to, batch, at, block_end - at)
        to += block_end - at
        plain += length
        at = block_end
    return to, plain


@kernel
def join_payloads(table: Longs, count: int, codec: int, out: Bytes, result: Longs) -> None:
    """`result` is the bytes written, or -1 for damage, and for snappy their size when decompressed."""
    to, plain = SNAPPY_LENGTH_BYTES if codec == SNAPPY else 0, 0
    for row in range(0, COLUMNS * count, COLUMNS):
        batch = bytes_at(table[row + ADDRESS])
        if to < 0 or table[row + RECORDS] == 0 or batch_attributes(batch) & CODEC_BITS != codec:
            continue
        if codec == SNAPPY:
            to, more = _join_snappy(batch, out, to)
            plain += more
        else:
            copy_bytes(out, to, batch, HEADER_BYTES, table[row + SIZE] - HEADER_BYTES)
            to += table[row + SIZE] - HEADER_BYTES
    if codec == SNAPPY:
        for index in range(SNAPPY_LENGTH_BYTES):
            out[index] = plain >> 7 * index | (MORE if index < SNAPPY_LENGTH_BYTES - 1 else 0)
    result[0], result[1] = to, plain


def decompress(table: NDArray[np.int64], codec: int, payload_bytes: int, max_bytes: int) -> list[pa.Buffer]:
    """Return the records of the batches that use `codec`, in parts. Their payloads add up to `payload_bytes`."""
    joined, result = HOST.allocate(SNAPPY_LENGTH_BYTES + payload_bytes), HOST.write([0, 0])
    HOST.launch(join_payloads, 1, HOST.upload(table), len(table), codec, joined, result)
    size, plain = HOST.read(result)
    damaged = BatchError(f"its {_NAMES[codec]} data is damaged")
    if size < 0:
        raise damaged
    parts = []
    try:
        if codec != SNAPPY:
            with pa.CompressedInputStream(pa.BufferReader(joined.slice(0, size)), _NAMES[codec]) as stream:
                while plain <= max_bytes and (part := stream.read_buffer(_READ_BYTES)).size:
                    parts.append(part)
                    plain += part.size
        elif plain <= max_bytes:
            parts.append(pa.decompress(joined.slice(0, size), plain, "snappy"))
    except (OSError, pa.ArrowInvalid) as error:
        raise damaged from error
    if plain > max_bytes:
        raise OversizeError(f"a record batch is over {MAX_PLAIN_BYTES >> 20} MiB when decompressed")
    return parts
