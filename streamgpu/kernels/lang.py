"""The kernel language: plain Python that Numba compiles for the CPU and for CUDA.

- Values are `int` (always signed 64 bits, wrapping), `float` (64 bits), `bool`, pointers, and tuples of these.
  There are no unsigned types, since Numba turns a mix of signed and unsigned into floats; `shift_right`, `below`
  and `multiply_high` treat an int as unsigned. Write a constant of 2**63 or more as `signed(0x...)`, at module level.
- A pointer has no length and no bounds check. Loading widens to `int`; storing truncates.
- A kernel may use, by their global names, other plain functions, int, float and bool constants, the functions of
  `math`, and the intrinsics below. It cannot raise, allocate or recurse: it reports through a buffer.
- Shifts by 64 or more, division by zero, `int()` of a float that does not fit, `min` or `max` of a NaN, `int ** int`,
  `round(x, n)` and a `range` that steps past 64 bits give different answers on the two machines. Guard against them.
- `for i in range(thread_index(), n, thread_count())` is a grid-stride loop on CUDA and a plain loop on the CPU,
  where a launch is one thread and the atomics are plain reads and writes. `if ON_GPU:` is settled at compile time.
- A `Single` is a 32-bit float. `+ - *` on two of them round to 32 bits; with any other number they give a `float`.

Threads may cooperate. On CUDA a block has `BLOCK_THREADS` threads, in warps of `WARP_THREADS` lanes. On the CPU a
launch is one block of one warp of one lane, so code that steps by `block_size()` runs on both. The rules are CUDA's:

- Every thread of a block must reach the same `barrier()`, so loop by `block_index()`, and do not return early.
- A warp operation names its lanes in a mask, and each of those must call it with that mask. Lanes do not run in step,
  and only `warp_barrier` orders their memory.
- Blocks run in any order, and some only after others have ended. So a block may wait only for work that a running block
  has already taken, as `primitives.lookback` does.
"""

from collections.abc import Callable
from typing import Annotated, Any, NewType, Protocol, TypeAlias, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

ON_GPU: bool = False
"""Replaced for each target as a kernel is compiled."""

INT_MIN = -(1 << 63)
INT_MAX = (1 << 63) - 1

BLOCK_THREADS, WARP_THREADS = 128, 32
ALL_LANES = (1 << WARP_THREADS) - 1

Single = NewType("Single", float)
FourSingles = NewType("FourSingles", tuple[Single, Single, Single, Single])
TwoWords = NewType("TwoWords", tuple[int, int])
Constant: TypeAlias = Annotated[int, "constant"]
"""An intrinsic's parameter that must be given a literal, or the name of a global int."""


def signed(bits: int) -> int:
    """Return the int with these 64 bits. For constants: it is not callable from a kernel."""
    return bits - (1 << 64) if bits > INT_MAX else bits


class Bytes(Protocol):
    """A pointer to unsigned bytes."""

    def __getitem__(self, index: int, /) -> int: ...
    def __setitem__(self, index: int, value: int, /) -> None: ...


class UInt16s(Protocol):
    """A pointer to unsigned 16-bit integers."""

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


class Float32s(Protocol):
    """A pointer to 32-bit floats. Loading widens to `float`, which `single` undoes at no cost. Storing rounds."""

    def __getitem__(self, index: int, /) -> float: ...
    def __setitem__(self, index: int, value: float, /) -> None: ...


Pointer = Bytes | UInt16s | Int32s | Longs | Floats | Float32s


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
    `(builder, on_gpu, *arguments) -> value`. An int or a pointer is an i64 there, a bool an i1, and a tuple an array.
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
def uint16s_at(address: int) -> UInt16s:
    """A pointer from an address, which must be a multiple of 2."""


@_builtin
def int32s_at(address: int) -> Int32s:
    """A pointer from an address, which must be a multiple of 4."""


@_builtin
def float32s_at(address: int) -> Float32s:
    """A pointer from an address, which must be a multiple of 4."""


@_builtin
def address_after(pointer: Pointer, nbytes: int) -> int:
    """`address_of(pointer) + nbytes`, in a form by which CUDA's compiler still knows a shared address for one."""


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
def load16(data: Pointer, at: int) -> TwoWords:
    """The 16 bytes from byte `at`, in one load. Their address must be a multiple of 16."""


@_builtin
def store16(data: Pointer, at: int, low: int, high: int) -> None:
    """Write 16 bytes from byte `at`, in one store. Their address must be a multiple of 16."""


@_builtin
def load_singles(values: Float32s, index: int) -> FourSingles:
    """Four values from `index`, in one load. Their address must be a multiple of 16."""


@_builtin
def single(value: float) -> Single:
    """Round to the nearest 32-bit float."""


@_builtin
def multiply_add(left: Single, right: Single, addend: Single) -> Single:
    """`left * right + addend`, rounded once. The compiler itself never fuses the two."""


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
    """Read a word that other threads change with atomics. Atomics order no other memory: see `fence`."""


@_builtin
def atomic_store(words: Longs, index: int, value: int) -> None:
    """Write a word that other threads read with atomics."""


_cooperative = intrinsic("streamgpu.kernels.compiler.cooperative")


@_cooperative
def block_index() -> int:
    """This block's number in the launch: 0 on the CPU."""


@_cooperative
def block_count() -> int:
    """How many blocks the launch has: 1 on the CPU. On CUDA it may be fewer than were asked for."""


@_cooperative
def block_thread() -> int:
    """This thread's number in its block: 0 on the CPU."""


@_cooperative
def block_size() -> int:
    """`BLOCK_THREADS`, or 1 on the CPU."""


@_cooperative
def lane_index() -> int:
    """This thread's number in its warp: 0 on the CPU."""


@_cooperative
def shared(nbytes: Constant) -> int:
    """The address of uninitialised memory that a block's threads share, aligned to 16. A kernel may have 48 KiB.

    Each place that calls it has its own, so a function that is called twice gets the same memory twice. On the CPU it
    lasts only until the calling function returns.
    """


@_cooperative
def barrier() -> None:
    """Wait for the block's threads. Each then sees what all of them wrote before."""


@_cooperative
def barrier_count(flag: bool) -> int:
    """A `barrier` that returns how many of the block's threads gave True."""


@_cooperative
def warp_barrier(lanes: int) -> None:
    """Wait for these lanes. Each then sees what all of them wrote before."""


@_cooperative
def ballot(lanes: int, flag: bool) -> int:
    """A bit for each of these lanes that gave True."""


@_cooperative
def shuffle(lanes: int, value: int, lane: int) -> int:
    """The value that `lane` gave, which must be among `lanes`."""


@_cooperative
def shuffle32(lanes: int, value: int, lane: int) -> int:
    """`shuffle` for a value that fits in 32 signed bits, at half the cost."""


@_cooperative
def match(lanes: int, value: int) -> int:
    """A bit for each of these lanes that gave the same value."""


@_cooperative
def fence() -> None:
    """Order memory between blocks.

    If one thread writes, calls `fence` and sets a flag with an atomic, then another that reads the flag with an atomic
    and calls `fence` sees the writes.
    """
