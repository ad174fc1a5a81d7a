"""The stable hash of a key. Checkpoints are filed by it, so it must never change.

All arithmetic wraps in 64 unsigned bits, and `mix` is the finaliser of SplitMix64. The hash starts at 0, and each
of the key's values in turn makes it `mix(hash + GOLDEN + word)`, where the word is:

    integer, boolean, time   its value in two's complement (a time in its type's own unit)
    float                    its bits as a float64, with 0.0 for -0.0 and 0x7FF8000000000000 for every NaN
    string, binary           `w = mix(length + GOLDEN)`, then `w = mix(w ^ chunk)` for each little-endian 8 bytes,
                             the last padded with zeros
    decimal, to 18 digits    its unscaled integer
    any other type           as a string of its bytes, which `columns.packing` defines
    null, of any type        NULL_WORD

The key group is `hash * key_groups >> 64`, and it belongs to task `group * tasks // key_groups`.
"""

from streamgpu.columns.packing import float_key as float_key
from streamgpu.columns.packing import one_nan as one_nan
from streamgpu.kernels.lang import Bytes, inline, load8, shift_right, signed

GOLDEN = signed(0x9E3779B97F4A7C15)
NULL_WORD = signed(0xA0761D6478BD642F)

_MIX_FIRST = signed(0xBF58476D1CE4E5B9)
_MIX_SECOND = signed(0x94D049BB133111EB)


@inline
def mix(word: int) -> int:
    word = (word ^ shift_right(word, 30)) * _MIX_FIRST
    word = (word ^ shift_right(word, 27)) * _MIX_SECOND
    return word ^ shift_right(word, 31)


@inline
def last_chunk(data: Bytes, length: int) -> int:
    """The `length % 8` bytes that follow the whole chunks, read with no load past the end."""
    left = length & 7
    if left != 0 and length > 8:
        return shift_right(load8(data, length - 8), 64 - 8 * left)
    chunk = 0
    while left > 0:
        left -= 1
        chunk = chunk << 8 | data[left]
    return chunk


def hash_bytes(data: Bytes, length: int, seed: int) -> int:
    word = mix(length + seed)
    for at in range(0, length - 7, 8):
        word = mix(word ^ load8(data, at))
    return mix(word ^ last_chunk(data, length)) if length & 7 else word
