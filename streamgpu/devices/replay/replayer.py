"""Runs a function for each batch: as Python at first, and from then on as a recording."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa

from streamgpu.core.errors import EngineError
from streamgpu.devices.base import Argument, Buffer, BufferRing, DeviceStream, LaterRead, Play
from streamgpu.devices.recording import ALIGNMENT, RESULTS, RUNNING, SCRATCH, STOPPED
from streamgpu.devices.replay.signature import Build, Match, Signature
from streamgpu.devices.replay.tracing import (
    ALLOCATE,
    FILL,
    READ,
    WRITE,
    StreamCall,
    StreamView,
    TracedAllocation,
    TracedInt,
    Tracer,
    UnrecordableError,
    aligned,
    launch_name,
    launch_words,
    value_of,
)
from streamgpu.kernels.kernel import Kernel

PATIENCE = 4
"""How many batches take the general path before one is recorded. To record costs as much as some dozens of them."""
_MOST_PATIENCE = 1 << 10
_WORTHWHILE_REPLAYS = 64
_MOST_RECORDINGS = 4
_HEADROOM, _DECAY, _MOST_SLACK = 1.25, 0.95, 2
_SPARE_BYTES = 2 << 10

ReplayTotals = MutableMapping[str, float]
"""Where a replayer adds up its `replays` and its `general_runs`."""
_Result = TypeVar("_Result")
_log = logging.getLogger("streamgpu")


class _ArenaSizer:
    """The size of an arena for the next batch: what does not depend on the batch, and the rest in proportion to it.

    A result keeps its whole arena alive, while queues count only its own bytes. So the proportion falls at once after
    a batch that needed far less. And a small batch's proportion may be thousands of times a large one's, so an arena is
    never much larger than the stream's micro-batch, or than some batch has needed.
    """

    def __init__(self, allocations: Sequence[TracedAllocation], arena: int, size: int, batch_bytes: int) -> None:
        allocations = [each for each in allocations if each.arena == arena]
        fixed = [aligned(value_of(each.nbytes)) for each in allocations if not isinstance(each.nbytes, TracedInt)]
        self._fixed_bytes = sum(fixed) + ALIGNMENT * (len(allocations) - len(fixed))
        self._spare_bytes = self._fixed_bytes + _SPARE_BYTES * (len(fixed) < len(allocations))
        self._ratio, self._most_bytes = 0.0, _MOST_SLACK * batch_bytes
        self.observe(sum(aligned(value_of(each.nbytes)) for each in allocations), size)

    def nbytes(self, size: int) -> int:
        return self._spare_bytes + min(int(size * self._ratio * _HEADROOM), self._most_bytes) & -ALIGNMENT

    def observe(self, used_bytes: int, size: int) -> None:
        size, earlier = size or 1, self._ratio * _DECAY
        self._ratio = max((used_bytes - self._fixed_bytes) / size, min(earlier, _MOST_SLACK * used_bytes / size))
        if _MOST_SLACK * used_bytes > self._most_bytes:
            self._most_bytes = _MOST_SLACK * used_bytes


@dataclass(slots=True)
class _Replay:
    """A recording that is loaded on a stream, with what turns inputs and results into words and back."""

    match: Match
    play: Play
    build: Build
    calls: Sequence[tuple[int, StreamCall]]
    scratch: _ArenaSizer
    results: _ArenaSizer
    constant_buffers: object
    batch_bytes: int
    """The stream's, by which the code may have judged its batch."""


class Replayer:
    """The runner of `function(stream, *inputs)` for one batch after another, on one stream and from one thread.

    The function is ordinary host code, under two rules. All that may differ between its calls is among its inputs, as
    `signature.py` describes them. And it changes nothing but device memory, through the stream that it is given.

    A batch that fails a check has had some of its launches. The function is then called for it, on a stream that
    answers those calls from the control block. So nothing is done twice, and a recording may change state.
    """

    def __init__(self, stream: DeviceStream, totals: ReplayTotals, ring: BufferRing | None = None) -> None:
        self.replays = 0
        self._stream, self._totals = stream, totals
        self._allocate = (ring or stream.ring()).allocate
        self._loaded: list[_Replay] = []
        """The latest first. There is one for each form of inputs."""
        self._patience = PATIENCE
        self._unmatched = self._stopped_in_a_row = self._replays_at_attempt = 0

    def run(self, function: Callable[..., _Result], size: int, *inputs: Any) -> _Result:
        """`size` is what the batch's memory is about in proportion to, such as its rows. `function` never changes."""
        for replay in self._loaded:
            if (matched := replay.match(inputs)) is not None and replay.batch_bytes == self._stream.batch_bytes:
                break
        else:
            self._unmatched += 1
            return self._run_general(function, size, inputs, self._unmatched)
        words, nodes = matched
        allocate = self._allocate
        scratch, results = allocate(replay.scratch.nbytes(size)), allocate(replay.results.nbytes(size))
        scratch_at, results_at = scratch.address, results.address
        header = RUNNING, 0, scratch_at, scratch_at + scratch.size, results_at, results_at + results.size
        block = replay.play(header + words, (nodes, scratch, results, replay.constant_buffers))
        replay.scratch.observe(block[SCRATCH] - scratch_at, size)
        replay.results.observe(block[RESULTS] - results_at, size)
        if block[STOPPED] == RUNNING:
            self.replays += 1
            self._totals["replays"] += 1
            self._stopped_in_a_row = 0
            result: _Result = replay.build(block, results, nodes)
            return result
        self._stopped_in_a_row += 1
        done = [
            StreamCall(call.what, [block[at] for at in call.arguments], [block[at] for at in call.result])
            for end, call in replay.calls
            if end <= block[STOPPED]
        ]
        return self._run_general(function, size, inputs, self._stopped_in_a_row, done, (scratch, results))

    def _run_general(
        self,
        function: Callable[..., _Result],
        size: int,
        inputs: tuple[Any, ...],
        misses: int,
        done: Sequence[StreamCall] = (),
        arenas: Sequence[Buffer] = (),
    ) -> _Result:
        self._totals["general_runs"] += 1
        if self.replays - self._replays_at_attempt >= _WORTHWHILE_REPLAYS:
            self._patience = PATIENCE
        stream = self._stream
        if misses < self._patience:
            return _ResumingStream(stream, done, arenas).run(function, inputs)[0] if done else function(stream, *inputs)
        self._patience, self._replays_at_attempt = min(2 * self._patience, _MOST_PATIENCE), self.replays
        self._unmatched = self._stopped_in_a_row = 0
        with closing(Tracer(stream)) as tracer:
            signature, batch_bytes = Signature(inputs, tracer), stream.batch_bytes
            others = [each for each in self._loaded if each.match(inputs) is None and each.batch_bytes == batch_bytes]
            result, tracer.observed = _ResumingStream(stream, done, arenas).run(function, inputs)
            try:
                match, build = signature.compile(function(tracer, *signature.stand_ins), result)
                recording = tracer.recording()
            except (UnrecordableError, Exception) as error:  # The real run has just passed, so the stand-ins caused it.
                _log.debug("%s is not recorded: %s", function.__qualname__, repr(error))
                return result
            if (play := stream.load(recording)) is not None:
                scratch, results = (
                    _ArenaSizer(tracer.allocations, arena, size, batch_bytes) for arena in (SCRATCH, RESULTS)
                )
                replay = _Replay(
                    match, play, build, tracer.calls, scratch, results, tracer.constant_buffers, batch_bytes
                )
                self._loaded = [replay, *others][:_MOST_RECORDINGS]
        return result


class _ResumingStream(StreamView):
    """The stream on which a function takes a batch over from a recording. It also notes the calls, for a `Tracer`."""

    def __init__(self, stream: DeviceStream, done: Sequence[StreamCall], arenas: Sequence[Buffer]) -> None:
        super().__init__(stream)
        self._calls: list[StreamCall] = []
        self._done, self._arenas = deque(done), arenas

    def run(self, function: Callable[..., _Result], inputs: tuple[Any, ...]) -> tuple[_Result, list[StreamCall]]:
        """Return the function's result and its calls. A cache may keep this stream as its key, so it keeps neither."""
        try:
            result = function(self, *inputs)
            if self._done:
                raise EngineError(f"recorded code depends on more than its inputs: it left out {self._done[0].what}")
            return result, self._calls
        finally:
            self._calls, self._arenas = [], ()

    def allocate(self, nbytes: int) -> Buffer:
        return self._memory(ALLOCATE, [nbytes], lambda: self._stream.allocate(nbytes))

    def filled(self, nbytes: int, byte: int = 0) -> Buffer:
        return self._memory(FILL, [nbytes, byte], lambda: self._stream.filled(nbytes, byte))

    def write(self, words: Iterable[int]) -> Buffer:
        given = list(words)
        return self._memory(WRITE, given, lambda: self._stream.write(given))

    def read(self, buffer: Buffer) -> list[int]:
        arguments = [buffer.address, buffer.size]
        words = self._skip(READ, arguments) if self._done else self._stream.read(buffer)
        self._calls.append(StreamCall(READ, arguments, words))
        return list(words)

    def launch(self, kernel: Kernel, threads: int, *arguments: Argument) -> None:
        name, words = launch_name(kernel), launch_words(kernel, threads, arguments)
        if self._done:
            self._skip(name, words)
        else:
            self._stream.launch(kernel, threads, *arguments)
        self._calls.append(StreamCall(name, words, []))

    def staging(self, nbytes: int) -> pa.Buffer:
        return self._stream.staging(nbytes)

    def upload(self, data: Any) -> Buffer:
        return self._stream.upload(data)

    def download(self, buffer: Buffer) -> pa.Buffer:
        return self._stream.download(buffer)

    def read_later(self, buffer: Buffer) -> LaterRead:
        return self._stream.read_later(buffer)

    def wait(self) -> None:
        self._stream.wait()

    def hold(self, owner: object) -> None:
        self._stream.hold(owner)

    def _memory(self, what: str, arguments: list[int], make: Callable[[], Buffer]) -> Buffer:
        if self._done:
            address, size = self._skip(what, arguments)
            arena = next(each for each in self._arenas if 0 <= address - each.address <= each.size - size)
            buffer = arena.slice(address - arena.address, size)
        else:
            buffer = make()
        self._calls.append(StreamCall(what, arguments, [buffer.address]))
        return buffer

    def _skip(self, what: str, arguments: list[int]) -> Sequence[int]:
        call = self._done.popleft()
        if (call.what, call.arguments) != (what, arguments):
            raise EngineError(
                f"recorded code depends on more than its inputs: it called {what} with {arguments}, where its "
                f"recording called {call.what} with {call.arguments}"
            )
        return call.result
