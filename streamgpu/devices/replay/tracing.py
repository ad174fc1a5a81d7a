"""Makes a `Recording` by running host code on stand-ins for a batch's counts and buffers.

The code has just run for real on the same batch. This second run touches no device: it takes the addresses and the
words that the first was given, and must make the very same calls. Arithmetic on a stand-in becomes an operation, and a
branch on one becomes a check. Any other use raises `UnrecordableError`, so no batch's value can pass for a constant.
"""

import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from streamgpu.devices import recording as ops
from streamgpu.devices.base import Argument, DeviceStream
from streamgpu.devices.recording import ALIGNMENT, OPERATION_WORDS, RecordedLaunch, Recording
from streamgpu.kernels.kernel import Kernel
from streamgpu.kernels.lang import INT_MAX, INT_MIN, signed

ALLOCATE, FILL, WRITE, READ = "allocate", "filled", "write", "read"
WORD_BYTES = 8
_MOST_OPERATIONS = 1 << 13
"""A loop that runs longer goes by the batch's size, so its recording would serve no other batch."""
_ARITHMETIC: dict[int, Callable[[int, int], int]] = {
    ops.ADD: operator.add,
    ops.SUBTRACT: operator.sub,
    ops.MULTIPLY: operator.mul,
    ops.DIVIDE: operator.floordiv,
    ops.REMAINDER: operator.mod,
    ops.AND: operator.and_,
    ops.OR: operator.or_,
    ops.LESS: operator.lt,
    ops.EQUAL: operator.eq,
}


class UnrecordableError(BaseException):
    """Raised where traced code does what a recording cannot. The code's own `except Exception` must not catch it."""


class StreamCall(NamedTuple):
    """One call on a stream, with its arguments and its result as words, or as their places in a control block."""

    what: str
    arguments: Sequence[int]
    result: Sequence[int]


def launch_name(kernel: Kernel) -> str:
    """A generated kernel may be made again between two batches, so it goes by its digest."""
    return f"kernel {kernel.name} ({kernel.digest[:16]})"


def launch_words(kernel: Kernel, threads: Any, arguments: Sequence[Any]) -> list[Any]:
    words = [threads]
    for kind, value in zip(kernel.parameters, arguments, strict=True):
        if kind == "float":
            value = struct.unpack("q", struct.pack("d", value))[0]
        words.append(0 if value is None else getattr(value, "address", value))
    return words


def _refuse(*arguments: object) -> NoReturn:
    raise UnrecordableError("the host needs a count or a buffer of the batch for itself")


def _binary(code: int, swapped: bool = False, negated: bool = False) -> Callable[["TracedInt", Any], Any]:
    def apply(self: "TracedInt", other: Any) -> Any:
        if not isinstance(other, TracedInt | int | np.integer):
            return NotImplemented if other is None else _refuse()
        result = self.tracer.compute(code, *((other, self) if swapped else (self, other)))
        return self.tracer.compute(ops.EQUAL, result, 0) if negated else result

    return apply


class TracedInt:
    """The stand-in for an int that differs from batch to batch: its place in the block, and its value in this batch."""

    __slots__ = ("place", "tracer", "value")
    __array_ufunc__ = None

    def __init__(self, tracer: "Tracer", place: int, value: int) -> None:
        self.tracer, self.place, self.value = tracer, place, value

    __add__ = __radd__ = _binary(ops.ADD)
    __mul__ = __rmul__ = _binary(ops.MULTIPLY)
    __and__ = __rand__ = _binary(ops.AND)
    __or__ = __ror__ = _binary(ops.OR)
    __sub__, __rsub__ = _binary(ops.SUBTRACT), _binary(ops.SUBTRACT, swapped=True)
    __floordiv__, __rfloordiv__ = _binary(ops.DIVIDE), _binary(ops.DIVIDE, swapped=True)
    __mod__, __rmod__ = _binary(ops.REMAINDER), _binary(ops.REMAINDER, swapped=True)
    __lt__, __ge__ = _binary(ops.LESS), _binary(ops.LESS, negated=True)
    __gt__, __le__ = _binary(ops.LESS, swapped=True), _binary(ops.LESS, swapped=True, negated=True)
    __eq__, __ne__ = _binary(ops.EQUAL), _binary(ops.EQUAL, negated=True)
    __index__ = __float__ = __hash__ = __repr__ = __array__ = _refuse

    def __neg__(self) -> Any:
        return 0 - self

    def __lshift__(self, bits: int) -> Any:
        return self * (1 << bits)

    def __rshift__(self, bits: int) -> Any:
        return self // (1 << bits)

    def __bool__(self) -> bool:
        self.tracer.expect(self)
        return self.value != 0


@dataclass(eq=False)
class TracedAllocation:
    """Memory that traced code has asked for."""

    operation: int
    nbytes: TracedInt | int
    arena: int = ops.SCRATCH


class TracedBuffer:
    """The stand-in for a buffer, which is part of an allocation or of one of the inputs."""

    __slots__ = ("address", "size", "whole")

    def __init__(self, whole: "TracedAllocation | TracedBuffer | None", address: TracedInt, size: Any) -> None:
        self.whole: TracedAllocation | TracedBuffer = self if whole is None else whole
        self.address, self.size = address, size

    def slice(self, offset: Any, length: Any, /) -> "TracedBuffer":
        return TracedBuffer(self.whole, self.address + offset, length)

    __bool__ = __eq__ = __hash__ = __repr__ = __array__ = _refuse


class StreamView(DeviceStream):
    """The base of streams that stand for another. It equals that stream, so what is cached for one serves both."""

    def __init__(self, stream: DeviceStream) -> None:
        self._stream, self.device, self.quota = stream, stream.device, stream.quota

    @property
    def origin(self) -> DeviceStream:
        return self._stream

    def __eq__(self, other: object) -> bool:
        return other == self._stream

    def __hash__(self) -> int:
        return hash(self._stream)


class Tracer(StreamView):
    """The stream that traced code is given. It writes each call down as operations."""

    def __init__(self, stream: DeviceStream) -> None:
        super().__init__(stream)
        self.observed: Sequence[StreamCall] = ()
        """The calls of the real run."""
        self.calls: list[tuple[int, StreamCall]] = []
        """Each call in terms of places, and how many operations it takes for it to have been done."""
        self.allocations: list[TracedAllocation] = []
        self.constant_buffers: list[object] = []
        self._program: list[int] = []
        self._block = [0] * ops.HEADER_WORDS
        self._given_words = ops.HEADER_WORDS
        self._launches: list[RecordedLaunch] = []
        self._reads: list[int] = []
        self._constants: dict[int, int] = {}
        self._computed: dict[tuple[int, int, int], TracedInt] = {}
        self._expected: set[int] = set()

    def given(self, value: int) -> TracedInt:
        """Return the stand-in for the next word of the inputs. They come before anything else."""
        self._given_words += 1
        return self._new(value)

    def compute(self, code: int, left: Any, right: Any) -> TracedInt:
        key = code, self.place_of(left), self.place_of(right)
        if key not in self._computed:
            self._computed[key] = self._new(int(_ARITHMETIC[code](value_of(left), value_of(right))))
            self._add(code, self._computed[key].place, *key[1:])
        return self._computed[key]

    def expect(self, condition: TracedInt) -> None:
        if condition.place not in self._expected:
            self._expected.add(condition.place)
            self._add(ops.EXPECT, 0, condition.place, self.place_of(condition.value != 0))

    def place_of(self, word: Any) -> int:
        if isinstance(word, TracedInt):
            return word.place if word.tracer is self else _refuse()
        if (value := value_of(word)) not in self._constants:
            self._constants[value] = len(self._block)
            self._block.append(value)
        return self._constants[value]

    def recording(self) -> Recording:
        """Call it last, when each allocation's arena is known."""
        if len(self.calls) != len(self.observed):
            raise UnrecordableError("it made other calls the second time")
        for allocation in self.allocations:
            self._program[OPERATION_WORDS * allocation.operation + 3] = self.place_of(allocation.arena)
        return Recording(self._program, self._block, self._given_words, self._launches, self._reads)

    def close(self) -> None:
        """It is in a cycle with its stand-ins, which must not keep the stream or a buffer alive."""
        vars(self).clear()

    def allocate(self, nbytes: int) -> Any:
        return self._allocate(ALLOCATE, [nbytes], nbytes, lambda buffer: None)

    def filled(self, nbytes: int, byte: int = 0) -> Any:
        def fill(buffer: TracedBuffer) -> None:
            words = (nbytes + WORD_BYTES - 1) // WORD_BYTES  # An arena's blocks are whole words.
            self._launch(ops.fill_memory, [words, words, signed(int(byte) * 0x0101010101010101), buffer.address])

        return self._allocate(FILL, [nbytes, byte], nbytes, fill)

    def write(self, words: Iterable[int]) -> Any:
        given = list(words)

        def fill(buffer: TracedBuffer) -> None:
            for first in range(0, len(given), ops.PUT_WORDS):
                some, target = given[first : first + ops.PUT_WORDS], buffer.address + first * WORD_BYTES
                self._launch(ops.write_control, [1, len(some), *some, *[0] * (ops.PUT_WORDS - len(some)), target])

        return self._allocate(WRITE, given, len(given) * WORD_BYTES, fill)

    def read(self, buffer: Any) -> list[Any]:
        self._keep([buffer])
        arguments = [buffer.address, buffer.size]
        values = self._observed(READ, arguments)
        if buffer.size != len(values) * WORD_BYTES:  # This also makes it a check.
            raise UnrecordableError("it reads part of a word")
        if not self._reads or (self._launches and self._launches[-1].end > self._reads[-1]):
            self._reads.append(self._operations)
        words = [self._new(value) for value in values]
        for index, word in enumerate(words):
            self._add(ops.LOAD, word.place, self.place_of(buffer.address), self.place_of(index))
        self._note(READ, arguments, words)
        return words

    def launch(self, kernel: Kernel, threads: int, *arguments: Argument) -> None:
        self._keep(arguments)
        self._observed(launch_name(kernel), words := launch_words(kernel, threads, arguments))
        self._launch(kernel, words)
        self._note(launch_name(kernel), words, [])

    def staging(self, nbytes: int) -> NoReturn:
        _refuse()

    def upload(self, data: Any) -> NoReturn:
        raise UnrecordableError("it uploads")

    def download(self, buffer: Any) -> NoReturn:
        raise UnrecordableError("it downloads")

    def wait(self) -> NoReturn:
        raise UnrecordableError("it waits for another stream's sake")

    def hold(self, owner: object) -> NoReturn:
        self.wait()

    def read_later(self, buffer: Any) -> NoReturn:
        self.wait()

    @property
    def _operations(self) -> int:
        return len(self._program) // OPERATION_WORDS

    def _new(self, value: int) -> TracedInt:
        self._block.append(0)
        return TracedInt(self, len(self._block) - 1, value_of(value))

    def _add(self, *operation: int) -> None:
        if self._operations == _MOST_OPERATIONS:
            raise UnrecordableError("it is too long")
        self._program += operation

    def _keep(self, arguments: Sequence[Any]) -> None:
        self.constant_buffers += [a for a in arguments if hasattr(a, "address") and not isinstance(a, TracedBuffer)]

    def _observed(self, what: str, arguments: Sequence[Any]) -> Sequence[int]:
        """Return the result that the real run had from this call."""
        real = self.observed[len(self.calls)] if len(self.calls) < len(self.observed) else None
        if real is None or real.what != what or list(real.arguments) != list(map(value_of, arguments)):
            raise UnrecordableError("it made other calls the second time")
        return real.result

    def _note(self, what: str, arguments: Sequence[Any], result: Sequence[TracedInt]) -> None:
        places = (list(map(self.place_of, words)) for words in (arguments, result))
        self.calls.append((self._operations, StreamCall(what, *places)))

    def _allocate(self, what: str, arguments: list[Any], nbytes: Any, fill: Callable[[TracedBuffer], None]) -> Any:
        address = self._new(*self._observed(what, arguments))
        self.allocations.append(allocation := TracedAllocation(self._operations, nbytes))
        self._add(ops.TAKE, address.place, self.place_of(nbytes), 0)
        fill(buffer := TracedBuffer(allocation, address, nbytes))
        self._note(what, arguments, [address, nbytes])
        return buffer

    def _launch(self, kernel: Kernel, words: Sequence[Any]) -> None:
        """Its threads are set last. Until then they are 0, so a GPU skips a launch that the run did not reach."""
        (threads, *parameters), at = words, len(self._block)
        self._block += [0, 0, *(0 if isinstance(word, TracedInt) else value_of(word) for word in parameters)]
        for place, word in enumerate(parameters, at + ops.PARAMETERS):
            if isinstance(word, TracedInt):
                self._add(ops.MOVE, place, self.place_of(word), 0)
        self._add(ops.MOVE, at + ops.THREADS, self.place_of(threads), 0)
        self._add(ops.CALL, at, at + ops.FUNCTION, at + ops.THREADS)
        known = None if isinstance(threads, TracedInt) else value_of(threads)
        self._launches.append(RecordedLaunch(kernel, at, known, self._operations))


def value_of(word: Any) -> int:
    """Return a word's value in the batch that is being traced."""
    if isinstance(word, TracedInt):
        return word.value
    if not INT_MIN <= (value := int(operator.index(word))) <= INT_MAX:
        raise UnrecordableError("it has a number of more than 64 bits")
    return value


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT
