"""A short check that a device gives the answers that Python does. It catches a broken compiler, driver or GPU."""

import math
from collections import defaultdict

import numpy as np

from streamgpu.core.errors import DeviceError
from streamgpu.devices.base import Buffer, Device, DeviceStream
from streamgpu.devices.replay.replayer import PATIENCE, Replayer
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    Bytes,
    Floats,
    Longs,
    atomic_add,
    atomic_add_float,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_swap_if,
    load8,
    multiply_high,
    signed,
    thread_count,
    thread_index,
)

_ROWS = 1500
_MULTIPLIER = signed(0x9E3779B97F4A7C15)
_DIVISOR = 1_000_003
_MASK = 2**64 - 1
_FILL = 0x5A


class WrongAnswerError(DeviceError):
    """Raised when a device does the check's work, and its answers differ from Python's."""


@kernel
def known_answers(rows: int, tenth: float, data: Bytes, ints: Longs, floats: Floats, words: Longs, sum: Floats) -> None:
    """A row is the word at each byte of `data`. `words` has the rows' sum, least and greatest, and a count."""
    for row in range(thread_index(), rows, thread_count()):
        word = load8(data, row)
        ints[row] = multiply_high(word, _MULTIPLIER) ^ (word * _MULTIPLIER + word // _DIVISOR)
        # A fused multiply-add would change the first term.
        floats[row] = (tenth * row - row / 10) + math.sqrt(row) * 1e-14
        atomic_add(words, 0, word)
        atomic_min(words, 1, word)
        atomic_max(words, 2, word)
        atomic_add_float(sum, 0, row / 4)
        if row % 64 == 0:
            seen = atomic_load(words, 3)
            while atomic_swap_if(words, 3, seen, seen + 1) != seen:
                seen = atomic_load(words, 3)


def check_known_answers(device: Device, stream: DeviceStream | None = None) -> None:
    """Raise a `DeviceError` that names what is wrong: copies, integers, floats or atomics."""
    data, stream = _data(), stream or device.stream()
    staged = stream.staging(len(data))
    memoryview(staged).cast("B")[:] = data
    answers = _launch(stream, _ROWS, uploaded := stream.upload(staged))
    stream.hold(uploaded)  # This records an event, which a driver may refuse on the CUDA stream of a partition.

    copied = uploaded.slice(3, 100), stream.upload(data), stream.filled(9, _FILL)
    copies = [stream.download(buffer).to_pybytes() for buffer in copied]
    wrong = [] if copies == [data[3:103], data, bytes([_FILL] * 9)] else ["copies"]
    _raise_for(device, wrong + _wrong_kinds(stream, answers, data))


def check_replayed_answers(device: Device) -> bool:
    """Check the same kernel in a recording, which on a GPU is a graph. Return False if the device would not run one."""
    data, stream = _data(), device.stream()
    replayer, uploaded = Replayer(stream, defaultdict(float)), stream.upload(data)
    for rows in [_ROWS // 2] * PATIENCE + [_ROWS]:
        answers = replayer.run(_read_then_launch, rows, stream.write([rows]), uploaded)
    _raise_for(device, [f"replayed {kind}" for kind in _wrong_kinds(stream, answers, data)])
    return replayer.replays > 0


def _data() -> bytes:
    return np.random.default_rng(0).bytes(_ROWS + 7)


def _launch(stream: DeviceStream, rows: int, data: Buffer) -> tuple[Buffer, ...]:
    answers = stream.allocate(8 * rows), stream.allocate(8 * rows), stream.write([0, 0, 0, 0]), stream.filled(8)
    stream.launch(known_answers, rows, rows, 0.1, data, *answers)
    return answers


def _read_then_launch(stream: DeviceStream, rows: Buffer, data: Buffer) -> tuple[Buffer, ...]:
    """After the read, it is the device that sizes the buffers and fills in the launch."""
    return _launch(stream, stream.read(rows)[0], data)


def _wrong_kinds(stream: DeviceStream, answers: tuple[Buffer, ...], data: bytes) -> list[str]:
    ints, floats, words, total = answers
    rows = [int.from_bytes(data[row : row + 8], "little", signed=True) for row in range(_ROWS)]
    found = {
        "integers": stream.download_array(ints).tolist(),
        "floats": stream.download_array(floats, np.float64).tolist(),
        "atomics": [*stream.read(words), *stream.download_array(total, np.float64)],
    }
    wanted = {
        "integers": [_mixed(word) for word in rows],
        "floats": [(0.1 * row - row / 10) + math.sqrt(row) * 1e-14 for row in range(_ROWS)],
        "atomics": [signed(sum(rows) & _MASK), min(rows), max(rows), len(rows[::64]), sum(range(_ROWS)) / 4],
    }
    return [name for name in wanted if found[name] != wanted[name]]


def _raise_for(device: Device, wrong: list[str]) -> None:
    if wrong:
        kinds = ", ".join(wrong)
        raise WrongAnswerError(f'device "{device.name}" ({device.describe()}) gave wrong answers for {kinds}')


def _mixed(word: int) -> int:
    high = (word & _MASK) * (_MULTIPLIER & _MASK) >> 64
    return signed((high ^ (word * _MULTIPLIER + word // _DIVISOR)) & _MASK)
