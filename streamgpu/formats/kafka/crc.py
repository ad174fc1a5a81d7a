"""CRC32C in a kernel: by the CPU's instruction on x86-64 and Arm, and bit by bit elsewhere.

A remainder is a polynomial with x**0 in bit 31.
"""
# mypy: disable-error-code="empty-body"

from streamgpu.kernels.lang import Bytes, inline, intrinsic, load8, shift_right

POLYNOMIAL = 0x82F63B78
ALL_ONES = 0xFFFFFFFF
STRIPE_BYTES = 2048

_lowered = intrinsic("streamgpu.formats.kafka.crc_instruction")


@_lowered
def has_instruction() -> bool:
    """Settled at compile time."""


@_lowered
def hardware_word(crc: int, word: int) -> int:
    """The remainder after 8 more bytes."""


def _shifted(crc: int, bits: int) -> int:
    """Multiply by x**bits."""
    for _ in range(bits):
        crc = crc >> 1 ^ POLYNOMIAL & -(crc & 1)
    return crc


STRIPE_FACTOR = _shifted(1 << 31, 8 * STRIPE_BYTES)


@inline
def _past_stripe(crc: int) -> int:
    """The remainder after a stripe of zeros."""
    product, factor = 0, STRIPE_FACTOR
    for power in range(32):
        product ^= factor & -(crc >> (31 - power) & 1)
        factor = _shifted(factor, 1)
    return product


@inline
def _add_word(crc: int, word: int) -> int:
    if has_instruction():
        return hardware_word(crc, word)
    return _shifted(_shifted(crc ^ word & ALL_ONES, 32) ^ shift_right(word, 32), 32)


def crc32c(data: Bytes, at: int, end: int) -> int:
    crc = ALL_ONES
    # The instruction takes three cycles but can start in every one, so three stripes are summed side by side.
    while end - at >= 3 * STRIPE_BYTES:
        second = third = 0
        for word in range(at, at + STRIPE_BYTES, 8):
            crc = _add_word(crc, load8(data, word))
            second = _add_word(second, load8(data, word + STRIPE_BYTES))
            third = _add_word(third, load8(data, word + 2 * STRIPE_BYTES))
        crc = _past_stripe(_past_stripe(crc) ^ second) ^ third
        at += 3 * STRIPE_BYTES
    while end - at >= 8:
        crc = _add_word(crc, load8(data, at))
        at += 8
    for byte in range(at, end):
        crc = _shifted(crc ^ data[byte], 8)
    return crc ^ ALL_ONES
