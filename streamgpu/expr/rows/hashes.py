"""MD5, SHA-1 and SHA-2's 32-bit hashes, as hexadecimal text. A word is the low half of an int."""

from streamgpu.expr.rows.intrinsics import choose
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, address_of, inline, longs_at, scratch, thread_count, thread_index

MD5, SHA1, SHA2 = range(3)
STATE_WORDS = 8
_WORD = 0xFFFFFFFF
_BLOCK_BYTES = 64
_MD5_SHIFTS = int.from_bytes(bytes([7, 12, 17, 22, 5, 9, 14, 20]), "little")
_MD5_LATER_SHIFTS = int.from_bytes(bytes([4, 11, 16, 23, 6, 10, 15, 21]), "little")
_ZERO, _LOWER_A = b"0a"


@inline
def _left(word: int, bits: int) -> int:
    word &= _WORD
    return (word << bits | word >> 32 - bits) & _WORD


@inline
def _right(word: int, bits: int) -> int:
    return _left(word, 32 - bits)


def _load(data: Bytes, start: int, length: int, at: int, end: int, is_little: bool, words: Longs) -> None:
    """Read the block at `at` of the padded message, which ends at `end` with its length in bits."""
    for place in range(16):
        words[place] = 0
    for place in range(_BLOCK_BYTES):
        index = at + place
        byte = data[start + index] if index < length else choose(index == length, 0x80, 0)
        if index >= end - 8:
            byte = 8 * length >> 8 * choose(is_little, index - end + 8, end - 1 - index) & 0xFF
        words[place >> 2] |= byte << 8 * choose(is_little, place & 3, 3 - (place & 3))


def _md5(state: Longs, words: Longs, constants: Longs) -> None:
    a, b, c, d = state[0], state[1], state[2], state[3]
    for step in range(64):
        if step < 16:
            mixed, place = b & c | ~b & d, step
        elif step < 32:
            mixed, place = d & b | ~d & c, 5 * step + 1
        elif step < 48:
            mixed, place = b ^ c ^ d, 3 * step + 5
        else:
            mixed, place = c ^ (b | ~d), 7 * step
        shift = choose(step < 32, _MD5_SHIFTS, _MD5_LATER_SHIFTS) >> 8 * (step >> 2 & 4 | step & 3) & 0xFF
        a, b, c, d = d, b + _left(a + mixed + constants[step] + words[place & 15], shift), b, c
    state[0], state[1], state[2], state[3] = state[0] + a, state[1] + b, state[2] + c, state[3] + d


def _sha1(state: Longs, words: Longs, constants: Longs) -> None:
    a, b, c, d, e = state[0], state[1], state[2], state[3], state[4]
    for step in range(80):
        if step >= 16:
            words[step] = _left(words[step - 3] ^ words[step - 8] ^ words[step - 14] ^ words[step - 16], 1)
        mixed = choose(step < 20, b & c | ~b & d, choose(step // 20 == 2, b & c | b & d | c & d, b ^ c ^ d))
        a, b, c, d, e = _left(a, 5) + mixed + e + constants[step // 20] + words[step], a, _left(b, 30), c, d
    state[0], state[1], state[2], state[3] = state[0] + a, state[1] + b, state[2] + c, state[3] + d
    state[4] += e


def _sha2(state: Longs, words: Longs, constants: Longs) -> None:
    a, b, c, d, e, f, g, h = state[0], state[1], state[2], state[3], state[4], state[5], state[6], state[7]
    for step in range(64):
        if step >= 16:
            old, new = words[step - 15], words[step - 2]
            spread = (_right(old, 7) ^ _right(old, 18) ^ old >> 3) + (_right(new, 17) ^ _right(new, 19) ^ new >> 10)
            words[step] = words[step - 16] + words[step - 7] + spread & _WORD
        first = h + (_right(e, 6) ^ _right(e, 11) ^ _right(e, 25)) + (e & f ^ ~e & g) + constants[step] + words[step]
        second = (_right(a, 2) ^ _right(a, 13) ^ _right(a, 22)) + (a & b ^ a & c ^ b & c)
        a, b, c, d, e, f, g, h = first + second, a, b, c, d + first, e, f, g
    state[0], state[1], state[2], state[3] = state[0] + a, state[1] + b, state[2] + c, state[3] + d
    state[4], state[5], state[6], state[7] = state[4] + e, state[5] + f, state[6] + g, state[7] + h


@kernel
def hash_texts(rows: int, offsets: Longs, data: Bytes, kind: int, table: Longs, digits: int, out: Bytes) -> None:
    """`table` has the first state, in `STATE_WORDS`, and then the constants of the steps."""
    memory = address_of(scratch())
    state, words = longs_at(memory), longs_at(memory + 8 * STATE_WORDS)
    constants = longs_at(address_of(table) + 8 * STATE_WORDS)
    for row in range(thread_index(), rows, thread_count()):
        length = offsets[row + 1] - offsets[row]
        end = (length + 8) // _BLOCK_BYTES * _BLOCK_BYTES + _BLOCK_BYTES
        for place in range(STATE_WORDS):
            state[place] = table[place]
        for at in range(0, end, _BLOCK_BYTES):
            _load(data, offsets[row], length, at, end, kind == MD5, words)
            if kind == MD5:
                _md5(state, words, constants)
            elif kind == SHA1:
                _sha1(state, words, constants)
            else:
                _sha2(state, words, constants)
        for place in range(digits):
            digit = state[place >> 3] >> 4 * choose(kind == MD5, place & 7 ^ 1, 7 - (place & 7)) & 0xF
            out[row * digits + place] = digit + choose(digit < 10, _ZERO, _LOWER_A - 10)
