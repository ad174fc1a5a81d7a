"""The kernel language: plain Python that Numba compiles for the CPU and for CUDA.

- Values are `int` (always signed 64 bits, wrapping), `float` (64 bits), `bool`, pointers, and tuples of these.
  There are no unsigned types, since Numba turns a mix of signed and unsigned into floats; `shift_right`, `below`
  and `multiply_high` treat an int as unsigned. Write a constant of 2**63 or more as `signed(0x...)`, at module level.
- A pointer has no length and no bounds check. Loading widens to `int`; storing truncates.
- A kernel may use, by their global names, other plain functions, int, float and bool constants, the functions of
  `math`, and the intrinsics below. It cannot raise, allocate or recurse: it reports through a buffer.
- Shifts by 64 or more, division by zero, `int()` of a float that does not fit, `min` or `max` of a NaN, `int ** int`
  and `round(x, n)` give different answers on the two machines. Guard against them.
- `for i in range(thread_index(), n, thread_count())` is a grid-stride loop on CUDA and a plain loop on the CPU,
  where a launch is one thread and the atomics are plain reads and writes. `if ON_GPU:` is settled at compile time.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

ON_GPU: bool = False
"""Replaced for each target as a kernel is compiled."""

INT_MIN = -(1 << 63)
INT_MAX = (1 << 63) - 1


def signed(bits: int) -> int:
    """Return the int with these 64 bits. For constants: it is not callable from a kernel."""
    return bits - (1 << 64) if bits > INT_MAX else bits


class Bytes(Protocol):
    """A pointer to unsigned bytes."""

    def __getitem__(self, index: int, /) -> int: ...
    def __setitem__(self, index: int, value: int, /) -> None: ...


class Int32s(Protocol):
    """A pointer to signed 32-bit integers."""

    def __getitem__(self, index: int, /) -> int: ...
    def __setitem__(self, index: int, value: int, /) -> None: ...


class Longs(Protocol):
    """A pointer to signed 64-bit integers."""

    def __getitem__(self, index: int, /) -> int: ...
    def __setitem__(self, index: int, value: int, /) -> None: ...


class Floats(Protocol):
    """A pointer to 64-bit floats."""

    def __getitem__(self, index: int, /) -> float: ...
    def __setitem__(self, index: int, value: float, /) -> None: ...


Pointer = Bytes | Int32s | Longs | Floats


def inline(function: _Function) -> _Function:
    """Always inline this function. Unmarked ones are left to the compiler."""
    function.__dict__["inlining"] = "alwaysinline"
    return function


def outline(function: _Function) -> _Function:
    """Never inline this function on the CPU: for large, rare paths, whose copies would slow the compiler."""
    function.__dict__["inlining"] = "noinline"
    return function


def intrinsic(module: str) -> Callable[[_Function], _Function]:
    """Declare a function that is written in LLVM IR. Its types are its annotations; its body is never run.

    `module` is imported by the compiler alone, and has a function of the same name:
    `(builder, on_gpu, *arguments) -> value`. An int or a pointer is an i64 there, a bool an i1.
    """

    def declare(function: _Function) -> _Function:
        function.__dict__["lowered_in"] = module
        return function

    return declare


_builtin = intrinsic("streamgpu.kernels.compiler.intrinsics")


@_builtin
def thread_index() -> int:
    """This thread's number in the launch: 0 on the CPU."""


@_builtin
def thread_count() -> int:
    """How many threads the launch has: 1 on the CPU. On CUDA it may be more or fewer than were asked for."""


@_builtin
def address_of(pointer: Pointer) -> int:
    """The pointer's address: 0 if the launch passed None."""


@_builtin
def bytes_at(address: int) -> Bytes:
    """A pointer from an address."""


@_builtin
def longs_at(address: int) -> Longs:
    """A pointer from an address, which must be a multiple of 8."""


@_builtin
def floats_at(address: int) -> Floats:
    """A pointer from an address, which must be a multiple of 8."""


@_builtin
def scratch() -> Bytes:
    """`SCRATCH_BYTES` of uninitialised memory, aligned to 8 and private to this call of the calling function."""


SCRATCH_BYTES = 1024


@_builtin
def load8(data: Bytes, at: int) -> int:
    """The 8 bytes from `at`, little-endian, at any alignment. All 8 must lie within the buffer."""


@_builtin
def store8(data: Bytes, at: int, word: int) -> None:
    """Write 8 bytes from `at`, little-endian, at any alignment."""


@_builtin
def copy_bytes(target: Bytes, to: int, source: Bytes, at: int, count: int) -> None:
    """Copy between ranges that do not overlap."""


@_builtin
def prefetch(address: int) -> None:
    """Hint that the address will soon be used. It may be any address. Does nothing on CUDA."""


@_builtin
def shift_right(value: int, bits: int) -> int:
    """Shift in zeros, by 0 to 63 bits."""


@_builtin
def below(left: int, right: int) -> bool:
    """`left < right`, both taken as unsigned."""


@_builtin
def multiply_high(left: int, right: int) -> int:
    """The upper 64 bits of the 128-bit product, both taken as unsigned."""


@_builtin
def leading_zeros(value: int) -> int:
    """64 for 0."""


@_builtin
def trailing_zeros(value: int) -> int:
    """64 for 0."""


@_builtin
def count_ones(value: int) -> int:
    """How many of the 64 bits are set."""


@_builtin
def float_bits(value: float) -> int:
    """The float's IEEE 754 bits."""


@_builtin
def float_from_bits(bits: int) -> float:
    """The float with these IEEE 754 bits."""


@_builtin
def atomic_add(words: Longs, index: int, value: int) -> int:
    """Add, and return the old value."""


@_builtin
def atomic_add_float(words: Floats, index: int, value: float) -> float:
    """Add, and return the old value."""


@_builtin
def atomic_min(words: Longs, index: int, value: int) -> int:
    """Keep the smaller, and return the old value."""


@_builtin
def atomic_max(words: Longs, index: int, value: int) -> int:
    """Keep the larger, and return the old value."""


@_builtin
def atomic_swap_if(words: Longs, index: int, expected: int, value: int) -> int:
    """Store `value` if the word is `expected`, and return the old value."""


@_builtin
def atomic_load(words: Longs, index: int) -> int:
    """Read a word that other threads change with atomics. It orders no other memory: only a launch's end does."""
