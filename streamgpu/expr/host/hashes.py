"""Hashes an array of texts, with the kernel of `rows.hashes`. `hashlib` would cost a call of Python for each row."""

import bisect
import functools
import math

import numpy as np
import pyarrow as pa

from streamgpu.columns.column import WORD_BYTES
from streamgpu.devices.cpu import HOST
from streamgpu.expr.rows.hashes import MD5, SHA1, SHA2, STATE_WORDS, hash_texts

DIGITS = {"md5": 32, "sha1": 40, "sha224": 56, "sha256": 64}
_COUNTING = [0x67452301, 0xEFCDAB89, 0x98BADCFE, 0x10325476, 0xC3D2E1F0]


def _root(number: int, degree: int, bits: int) -> int:
    """Return the last 32 of the first `bits` bits of the root's fraction."""
    scaled = number << degree * bits
    root = math.isqrt(scaled) if degree == 2 else bisect.bisect(range(1 << 40), scaled, key=lambda n: n**degree) - 1
    return root & 0xFFFFFFFF


@functools.cache
def _table(name: str) -> tuple[int, list[int]]:
    """Return the kernel's kind and table, with the constants that each standard derives."""
    first = _COUNTING + [0] * (STATE_WORDS - len(_COUNTING))
    if name == "md5":
        return MD5, first + [int(abs(math.sin(step + 1)) * 2**32) for step in range(64)]
    if name == "sha1":
        return SHA1, first + [_root(number, 2, 30) for number in (2, 3, 5, 10)]
    primes = [n for n in range(2, 312) if all(n % factor for factor in range(2, n))]
    first = [_root(n, 2, 32) for n in primes[:8]] if name == "sha256" else [_root(n, 2, 64) for n in primes[8:16]]
    return SHA2, first + [_root(n, 3, 32) for n in primes]


def digests(texts: pa.Array, name: str) -> pa.Array:
    rows, digits = len(texts), DIGITS[name]
    if texts.null_count == rows:
        return pa.nulls(rows, pa.large_string())
    (kind, table), (_, offsets, data), out = _table(name), texts.buffers(), HOST.allocate(rows * digits)
    bounds = offsets.slice(texts.offset * WORD_BYTES)
    HOST.launch(hash_texts, rows, rows, bounds, data, kind, HOST.write(table), digits, out)
    buffers = [texts.is_valid().buffers()[1], pa.py_buffer(np.arange(rows + 1) * digits), out]
    return pa.Array.from_buffers(pa.large_string(), rows, buffers)
