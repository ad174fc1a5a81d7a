"""The most events a second that a GPU could give: its measured peaks over what an event needs, which is calculated."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from streamgpu.devices.base import Device, DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Floats, Longs, multiply_add, single, thread_count, thread_index

_UPLOAD_BYTES, _COPY_BYTES = 256 << 20, 1 << 30
_THREADS, _TURNS = 1 << 20, 4096
_OPERATIONS_A_TURN = 8
_REFERENCE_COLUMN_BYTES = 190
"""What the reference job's kernels read and write for an event beside its text. docs/gpus.md has the sum."""


@dataclass(frozen=True)
class Demand:
    """What one event needs. The bus carries both ways at once, so only the busier way counts."""

    bus_bytes: float
    memory_bytes: float
    operations: float = 0


@dataclass(frozen=True)
class Peaks:
    """What the device does in a second."""

    bus_bytes: float
    memory_bytes: float
    operations: float

    def limit(self, demand: Demand) -> tuple[str, float]:
        """Return what runs out first if all three overlap fully, and the events a second at which it does."""
        seconds = {
            "the bus": demand.bus_bytes / self.bus_bytes,
            "device memory": demand.memory_bytes / self.memory_bytes,
            "arithmetic": demand.operations / self.operations,
        }
        bound = max(seconds, key=seconds.__getitem__)
        return bound, 1 / seconds[bound]


def reference_demand(line_bytes: float) -> Demand:
    """The text is written once and read once."""
    return Demand(line_bytes, 2 * line_bytes + _REFERENCE_COLUMN_BYTES)


def nearest_demand(points: int, width: int) -> Demand:
    """A vector is written and read twice. Its 16-bit form, and a bound for every 16 points, are written and read."""
    return Demand(4 * width, (3 * 4 + 2 * 2) * width + 2 * 4 * points / 16, 2 * points * width)


@kernel
def copy_words(count: int, source: Longs, target: Longs) -> None:
    for at in range(thread_index(), count, thread_count()):
        target[at] = source[at]


@kernel
def multiply_and_add(count: int, turns: int, factor: float, out: Floats) -> None:
    for at in range(thread_index(), count, thread_count()):
        a, b, c, d = single(at + 0.1), single(at + 0.2), single(at + 0.3), single(at + 0.4)
        times, plus = single(factor), single(1.0)
        for _ in range(turns):
            a, b = multiply_add(a, times, plus), multiply_add(b, times, plus)
            c, d = multiply_add(c, times, plus), multiply_add(d, times, plus)
        out[at] = 0.0 + a + b + c + d


def measure_peaks(device: Device, scale: float) -> Peaks:
    stream, scale = device.stream(), min(scale, 1)
    upload_bytes, words, threads, turns = (
        max(64, round(size * scale)) for size in (_UPLOAD_BYTES, _COPY_BYTES // 8, _THREADS, _TURNS)
    )
    host, source, target = stream.staging(upload_bytes), stream.filled(8 * words), stream.allocate(8 * words)
    uploading = _fastest(stream, lambda: stream.upload(host))
    copying = _fastest(stream, lambda: stream.launch(copy_words, words, words, source, target))
    computing = _fastest(stream, lambda: stream.launch(multiply_and_add, threads, threads, turns, 0.5, target))
    return Peaks(upload_bytes / uploading, 2 * 8 * words / copying, threads * turns * _OPERATIONS_A_TURN / computing)


def _fastest(stream: DeviceStream, queue: Callable[[], object]) -> float:
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        queue()
        stream.wait()
        seconds.append(time.perf_counter() - started)
    return min(seconds)
