"""How a format's decoder has its kernels recorded, together with those that a spout's task runs next.

A decoder lies under wrappers that frame, route and rename, so it finds its task's recordings through `runner_for`.
"""

import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from streamgpu.columns.batch import Batch
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.devices.replay.replayer import Replayer, ReplayTotals

_MOST_DECODERS = 8


class HasBatch(Protocol):
    """The result of a decoder's kernels."""

    batch: Batch


_Result = TypeVar("_Result", bound=HasBatch)
_Any = TypeVar("_Any")


class DecodingRunner:
    """The runner of a decoder's kernels. This one just calls them."""

    def __init__(self, stream: DeviceStream) -> None:
        self.stream = stream
        self.upload: Callable[[pa.Buffer], Buffer] = stream.upload

    def run(self, decode: Callable[..., _Result], size: int, *inputs: Any) -> _Result:
        """Return `decode(stream, *inputs)`, a method that keeps the rules of a `Replayer`. `size` is in bytes."""
        return decode(self.stream, *inputs)


class RecordingRunner(DecodingRunner):
    """The runner of one spout task, which records each decoder together with `then(batch, given, stream)`."""

    def __init__(
        self, stream: DeviceStream, totals: ReplayTotals, then: Callable[[Batch, Any, DeviceStream], Any]
    ) -> None:
        self.stream, self._totals, self._then, self._ring = stream, totals, then, stream.ring()
        self.upload = self._ring.upload
        self._replayers: dict[object, Replayer] = {}
        self._given: Any = None
        self._last: tuple[Batch, Any] | None = None

    def around(self, decode: Callable[[], _Any], given: Any) -> tuple[_Any, tuple[Batch, Any] | None]:
        """Call `decode`. Also return the last batch that a decoder made meanwhile, with what `then` made of it."""
        _active.runner, self._given = self, given
        try:
            return decode(), self._last
        finally:
            _active.runner = self._last = None

    def run(self, decode: Callable[..., _Result], size: int, *inputs: Any) -> _Result:
        if (replayer := self._replayers.get(decode)) is None:
            if len(self._replayers) == _MOST_DECODERS:
                del self._replayers[next(iter(self._replayers))]
            replayer = self._replayers[decode] = Replayer(self.stream, self._totals, self._ring)
        both: tuple[_Result, Any] = replayer.run(_decode_then, size, decode, self._then, self._given, inputs)
        self._last = both[0].batch, both[1]
        return both[0]


def _decode_then(
    stream: DeviceStream, decode: Callable[..., _Result], then: Callable[..., Any], given: Any, inputs: tuple[Any, ...]
) -> tuple[_Result, Any]:
    result = decode(stream, *inputs)
    return result, then(result.batch, given, stream)


class _ActiveRunner(threading.local):
    """The runner of the task that is decoding on this thread."""

    runner: RecordingRunner | None = None


_active = _ActiveRunner()


def runner_for(stream: DeviceStream) -> DecodingRunner:
    runner = _active.runner
    return runner if runner is not None and runner.stream is stream else DecodingRunner(stream)
