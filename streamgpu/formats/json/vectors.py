"""Tests many bytes at once on the CPU. Bit i of a result is about byte i. All the bytes must be in the buffer.

Values that are usually short are tested `WIDTH` bytes at a time, and others a `BLOCK` at a time. That is one vector
with AVX-512, two with AVX2, and four on ARM.
"""

# mypy: disable-error-code="empty-body"

from streamgpu.kernels.lang import Bytes, intrinsic

WIDTH, BLOCK = 32, 64

_lowered = intrinsic("streamgpu.formats.json.vectors_ir")


@_lowered
def bytes_between(data: Bytes, at: int, low: int, high: int) -> int:
    """Which of `WIDTH` bytes from `at` are in `low..high`, ends included. The range may wrap from 255 to 0."""


@_lowered
def block_between(data: Bytes, at: int, low: int, high: int) -> int:
    """`bytes_between` for a block."""


@_lowered
def bytes_differing(data: Bytes, at: int, other: int) -> int:
    """Which of `WIDTH` bytes from `at` differ from those from `other`."""


@_lowered
def match_text_then_digits(data: Bytes, at: int, text: int, length: int) -> int:
    """How many bytes from `at`, `WIDTH` at most, match the `length` bytes at `text`, a digit from 1, and any digits.

    The kernel must never write to `data`, so that a loop can read the text just once.
    """


@_lowered
def match_text_then_plain(data: Bytes, at: int, text: int, length: int) -> int:
    """The same for a block, in which the text is followed by bytes that `block_not_plain` leaves unmarked."""


@_lowered
def block_not_plain(data: Bytes, at: int) -> int:
    """Which bytes of a block are quotes, backslashes, control characters or beyond ASCII."""


@_lowered
def fetch_ahead(data: Bytes, at: int) -> None:
    """Hint that a byte will be read, but not yet: it comes as far as the second-level cache. `at` may be anything."""
