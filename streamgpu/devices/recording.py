"""A recording: what the host did for one batch, as operations on the words of a control block.

The block holds every count, address and constant, and each launch's parameters. `run_operations` does the host's part:
it works out sizes, hands out memory from two arenas, and checks that the batch goes the way that the recorded one did.
On the CPU it also calls the kernels. On a GPU it runs between them, and they take their parameters from the block.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from streamgpu.kernels.kernel import Kernel, kernel
from streamgpu.kernels.lang import Longs, address_of, longs_at, thread_count, thread_index
from streamgpu.kernels.native import call_native

# The first words of the block, which the caller gives. The batch's inputs follow.
STOPPED = 0
"""`RUNNING`, or else the first operation that was not done."""
FAULTY = 1
"""0, or the place of a launch whose kernel raised."""
SCRATCH, RESULTS = 2, 4
"""Each arena is two words: its first free address, and its end. Only `RESULTS` outlives the run."""
HEADER_WORDS = 6
RUNNING = -1

# A launch's words.
FUNCTION, THREADS, PARAMETERS = range(3)
"""`FUNCTION` is 0 on a GPU. A launch whose `THREADS` is not above 0 does nothing."""

# An operation is its code, the place of its result, and the places of two operands.
OPERATION_WORDS = 4
MOVE, ADD, SUBTRACT, MULTIPLY, DIVIDE, REMAINDER, AND, OR, LESS, EQUAL, LOAD, TAKE, EXPECT, CALL = range(14)

ALIGNMENT = 64
PUT_WORDS = 4
_LARGEST_PRODUCT = 9e18


@dataclass(frozen=True)
class RecordedLaunch:
    """One launch of a recording."""

    kernel: Kernel
    at: int
    """The place of its words in the block."""
    threads: int | None
    """None if that depends on the batch."""
    end: int
    """How many operations come before it."""


@dataclass(frozen=True)
class Recording:
    """The operations and launches of one batch, which serve any batch that passes their checks."""

    program: Sequence[int]
    block: Sequence[int]
    """The control block, with the constants in place."""
    given_words: int
    launches: Sequence[RecordedLaunch]
    reads: Sequence[int]
    """Each operation that reads what the launches before it have written, where no earlier one has."""


@kernel
def run_operations(program: Longs, first: int, stop: int, block: Longs) -> None:
    """Arithmetic is Python's, so a result that may not fit in a word stops the run, as a failed check does."""
    if thread_index() != 0 or block[STOPPED] != RUNNING:
        return
    at = first
    while at < stop:
        code, target = program[OPERATION_WORDS * at], program[OPERATION_WORDS * at + 1]
        left, right = block[program[OPERATION_WORDS * at + 2]], block[program[OPERATION_WORDS * at + 3]]
        value, stops = left, False
        if code == ADD:
            value = left + right
            stops = (left ^ value) & (right ^ value) < 0
        elif code == SUBTRACT:
            value = left - right
            stops = (left ^ right) & (left ^ value) < 0
        elif code == MULTIPLY:
            value, stops = left * right, abs(float(left) * float(right)) > _LARGEST_PRODUCT
        elif (code == DIVIDE) | (code == REMAINDER):
            value, stops = left // max(right, 1), right <= 0
            if code == REMAINDER:
                value = left - value * right
        elif code == AND:
            value = left & right
        elif code == OR:
            value = left | right
        elif code == LESS:
            value = int(left < right)
        elif code == EQUAL:
            value = int(left == right)
        elif code == LOAD:
            value = longs_at(left)[right]
        elif code == TAKE:  # `right` is the place of the arena. One that is too small is left showing by how much.
            value = block[right]
            block[right] = value + (left + ALIGNMENT - 1 & -ALIGNMENT)
            stops = (left < 0) | (left > block[right + 1] - value)
        elif code == EXPECT:
            stops = (left != 0) != (right != 0)
        elif (code == CALL) & (left != 0) & (right > 0):
            stops = call_native(left, address_of(block) + 8 * (target + PARAMETERS), 0, 0) != 0
            block[FAULTY] = target * stops
        if stops:
            block[STOPPED] = at
            return
        if code < EXPECT:
            block[target] = value
        at += 1


@kernel
def fill_memory(words: int, word: int, target: Longs) -> None:
    for at in range(thread_index(), words, thread_count()):
        target[at] = word


@kernel
def write_control(count: int, first: int, second: int, third: int, fourth: int, target: Longs) -> None:
    for at in range(thread_index(), count, thread_count()):
        target[at] = first if at == 0 else second if at == 1 else third if at == 2 else fourth


KERNELS = run_operations, fill_memory, write_control
