"""A recording as nodes of a CUDA graph, and the ring of memory that it runs over."""

import array
import bisect
import struct
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Generic, TypeVar

import pyarrow as pa

from streamgpu.devices.base import Buffer
from streamgpu.devices.cpu import HOST
from streamgpu.devices.cuda.driver import CopyNode, CudaGraph, Function, GraphNode, KernelNode
from streamgpu.devices.cuda.pinned import block_size
from streamgpu.devices.recording import OPERATION_WORDS, RUNNING, STOPPED, Recording, run_operations
from streamgpu.kernels.kernel import Kernel
from streamgpu.kernels.lang import BLOCK_THREADS

_WORD_BYTES = 8
_IDLE_TAKES = 16
"""A block is freed once this many others have been taken while it was idle."""

_Block = TypeVar("_Block", bound=Buffer)


class GraphPart:
    """One recording on a GPU. The host does the operations before its first read, and sends the control block.

    After each later group of launches, one thread does the operations that read their results. A check that fails
    leaves the remaining launches with no threads, so the graph has no branch, and nothing in it ever changes.
    """

    def __init__(
        self,
        recording: Recording,
        functions: Mapping[Kernel, Function],
        program: Buffer,
        block: Buffer,
        pinned: pa.Buffer,
        most_blocks: int,
    ) -> None:
        """`functions` take their parameters from the block, but for `run_operations`. `pinned` is twice the block."""
        self.reads = bool(recording.reads)
        self.copied_bytes = block.size * (1 + self.reads)
        self.queued_at = -1
        """How often its stream had waited when it was last queued. It sends the block until the next wait."""
        self.graphs: dict[tuple[object, ...], CudaGraph] = {}
        """The graphs that end with it, by the `key` of each part in them."""
        self.key = object()
        self._memory = program, block, pinned
        sent, received = pinned.slice(0, block.size), pinned.slice(block.size, block.size)
        words = memoryview(pinned).cast("B").cast("q")
        self.sent, self.received = words[: len(recording.block)], words[len(recording.block) :]
        self.sent[:] = array.array("q", recording.block)
        self._fill = struct.Struct(f"{recording.given_words}q").pack_into
        bounds = [*recording.reads, len(recording.program) // OPERATION_WORDS]
        self._on_host = HOST.write(recording.program), 0, bounds[0], sent
        groups: list[list[GraphNode]] = [[CopyNode(block.address, sent.address, block.size, to_host=False)]]
        for first, stop in pairwise(bounds):
            groups.append([KernelNode(functions[run_operations], 1, 1, (program.address, first, stop, block.address))])
        for launch in recording.launches:
            blocks = most_blocks if launch.threads is None else min(-(-launch.threads // BLOCK_THREADS), most_blocks)
            if blocks > 0:
                words_at = (block.address + launch.at * _WORD_BYTES,)
                node = KernelNode(functions[launch.kernel], blocks, BLOCK_THREADS, words_at)
                groups[bisect.bisect_left(bounds, launch.end)].append(node)
        self.nodes = [node for group in groups for node in group]
        if self.reads:
            self.nodes.append(CopyNode(block.address, received.address, block.size, to_host=True))

    def start(self, words: Sequence[int]) -> bool:
        """Do the host's operations, and return whether the batch passed them. If not, nothing counts as done."""
        self._fill(self.sent, 0, *words)
        HOST.launch(run_operations, 1, *self._on_host)
        if self.sent[STOPPED] == RUNNING:
            return True
        self.sent[STOPPED] = 0
        return False


class BlockLoan(Generic[_Block]):
    """The use of one block of a `BlockRing`. It gives the block back when the last buffer that views it is dropped."""

    __slots__ = ("_returned", "block")

    def __init__(self, returned: deque[_Block], block: _Block) -> None:
        self._returned, self.block = returned, block

    def __del__(self) -> None:
        self._returned.append(self.block)  # Any thread may drop a buffer.


class BlockRing(Generic[_Block]):
    """Blocks of GPU memory that go round on one stream, whose order keeps one use of a block after another."""

    def __init__(self, allocate: Callable[[int], _Block]) -> None:
        self._allocate = allocate
        self._returned: deque[_Block] = deque()
        self._idle: list[tuple[int, _Block]] = []
        """Each with the count of takes at which it came back."""
        self._takes = 0

    def take(self, nbytes: int) -> BlockLoan[_Block]:
        self._takes += 1
        idle = self._idle = [each for each in self._idle if self._takes - each[0] <= _IDLE_TAKES]
        while self._returned:
            idle.append((self._takes, self._returned.popleft()))
        size = block_size(nbytes)
        if fitting := [(block.size, at) for at, (_, block) in enumerate(idle) if nbytes <= block.size <= 2 * size]:
            return BlockLoan(self._returned, idle.pop(min(fitting)[1])[1])
        return BlockLoan(self._returned, self._allocate(size))
