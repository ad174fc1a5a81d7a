"""Routes rows to key groups and tasks by the stable hash of their key, which `hashing` defines."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.columns.batch import Batch, Path
from streamgpu.columns.column import WORD_BYTES, Kind, WordColumn, flag_at, is_set, word_kind
from streamgpu.columns.select import gather
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import Kernel, kernel
from streamgpu.kernels.lang import Bytes, Longs, address_of, bytes_at, multiply_high, thread_count, thread_index
from streamgpu.primitives.compact import kept_rows, list_kept
from streamgpu.primitives.partition import group_rows, partition_kernels
from streamgpu.state.hashing import GOLDEN, NULL_WORD, float_key, hash_bytes, mix
from streamgpu.state.words import Words


@kernel
def hash_numbers(rows: int, floats: int, values: Longs, valid: Bytes, hashes: Longs) -> None:
    for row in range(thread_index(), rows, thread_count()):
        word = float_key(values[row]) if floats else values[row]
        hashes[row] = mix(hashes[row] + GOLDEN + (word if flag_at(valid, row, values) else NULL_WORD))


@kernel
def hash_strings(rows: int, keep: Bytes, views: Longs, valid: Bytes, hashes: Longs) -> None:
    for row in range(thread_index(), rows, thread_count()):
        word = NULL_WORD
        if is_set(keep, row) and is_set(valid, row):
            word = hash_bytes(bytes_at(views[2 * row]), views[2 * row + 1], GOLDEN)
        hashes[row] = mix(hashes[row] + GOLDEN + word)


@kernel
def choose_tasks(
    rows: int, key_groups: int, tasks: int, owners: Longs, keep: Bytes, hashes: Longs, others: Longs
) -> None:
    """Replace each hash by its task, or by `tasks` for a dropped row. `others`, unless None, gets a second task.

    `owners` has each key group's task. With None, each task has an even range of groups.
    """
    for row in range(thread_index(), rows, thread_count()):
        group = multiply_high(hashes[row], key_groups)
        task = owners[group] if address_of(owners) != 0 else group * tasks // key_groups
        if address_of(others) != 0:
            other = task + 1 + multiply_high(mix(hashes[row] + GOLDEN), tasks - 1)
            others[row] = other if other < tasks else other - tasks
        hashes[row] = tasks - (tasks - task) * flag_at(keep, row, hashes)  # A branch on `keep` would be mispredicted.


class KeyPartitioner:
    """A hash partitioner, which splits batches among tasks by key group. Threads may share it."""

    def __init__(self, types: Sequence[pa.DataType], key_groups: int, owners: Sequence[int] | None = None) -> None:
        """`owners` has the task to which `split` gives each key group, if that is not by even ranges."""
        self._owners = owners
        self._uploaded: dict[DeviceStream, Buffer] = {}
        self._kinds = [word_kind(type) for type in types]
        self._key_groups = key_groups

    def kernels(self, on_gpu: bool = False) -> list[Kernel]:
        """A GPU needs a small kernel more, which is otherwise compiled when it is first launched."""
        hashers = dict.fromkeys(hash_strings if kind is Kind.STRING else hash_numbers for kind in self._kinds)
        return [*hashers, choose_tasks, gather, *partition_kernels(on_gpu)]

    def group(self, batch: Batch, keys: Sequence[Path], tasks: int, stream: DeviceStream) -> tuple[Batch, list[int]]:
        """Return the kept rows by task and then in order, and where each task's rows end. Waits for the stream."""
        if batch.rows == 0 or tasks == 1:
            kept = batch.compact(stream)
            return kept, [kept.rows] * tasks
        if self._owners is not None and stream not in self._uploaded:
            self._uploaded[stream] = stream.upload(np.array(self._owners, np.int64))
        chosen = self._tasks(batch, keys, batch.rows, tasks, self._uploaded.get(stream), None, stream)
        order, ends = group_rows(chosen, batch.rows, tasks + 1, stream)
        ends.pop()  # The last bucket has the dropped rows.
        return batch.take(order, ends[-1], stream), ends

    def split(self, batch: Batch, keys: Sequence[Path], tasks: int, stream: DeviceStream) -> list[Batch | None]:
        """Return a view of each task's kept rows, or None if it has none. Waits for the stream."""
        grouped, ends = self.group(batch, keys, tasks, stream)
        return [grouped.slice(start, end - start) if end > start else None for start, end in pairwise([0, *ends])]

    def choices(
        self, batch: Batch, keys: Sequence[Path], tasks: int, stream: DeviceStream
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return two tasks for each row of a compacted batch: its key's owner, and another unless there is none."""
        others = stream.allocate(batch.rows * WORD_BYTES)
        owners = self._tasks(batch, keys, batch.rows, tasks, None, others, stream)
        return stream.download_array(owners), stream.download_array(others)

    def group_rows(self, batch: Batch, keys: Sequence[Path], rows: int, stream: DeviceStream) -> np.ndarray:
        """Return how many kept rows, of the first `rows`, are in each key group."""
        groups = self._tasks(batch, keys, rows, self._key_groups, None, None, stream)
        return np.bincount(stream.download_array(groups), minlength=self._key_groups + 1)[:-1]

    def _tasks(
        self,
        batch: Batch,
        keys: Sequence[Path],
        rows: int,
        tasks: int,
        owners: Buffer | None,
        others: Buffer | None,
        stream: DeviceStream,
    ) -> Buffer:
        keep = batch.keep
        hashes = hash_values([batch.words(path, stream) for path in keys], rows, keep, stream)
        stream.launch(choose_tasks, rows, rows, self._key_groups, tasks, owners, keep, hashes, others)
        return hashes


HASH_KERNELS = hash_numbers, hash_strings


def hash_values(columns: Iterable[WordColumn], rows: int, keep: Buffer | None, stream: DeviceStream) -> Buffer:
    """Return the stable hash of each row's values."""
    hashes = stream.filled(rows * WORD_BYTES)
    for column in columns:
        if (kind := word_kind(column.type)) is Kind.STRING:
            stream.launch(hash_strings, rows, rows, keep, column.values, column.valid, hashes)
        else:
            stream.launch(hash_numbers, rows, rows, int(kind is Kind.FLOAT), column.values, column.valid, hashes)
    return hashes


@kernel
def flag_leaving(rows: int, key_groups: int, leaving: Bytes, hashes: Longs, flags: Bytes) -> None:
    for row in range(thread_index(), rows, thread_count()):
        flags[row] = leaving[multiply_high(hashes[row], key_groups)]


LEAVING_KERNELS = *HASH_KERNELS, flag_leaving, list_kept
"""The kernels that `leaving_rows` launches."""


def leaving_rows(batch: Batch, keys: Sequence[str], leaving: NDArray[np.bool_], stream: DeviceStream) -> Words:
    """Return the rows whose key groups are `leaving`. The batch has no `keep`. Waits for the stream."""
    hashes = hash_values([batch.words((key,), stream) for key in keys], batch.rows, None, stream)
    by_group, flags = stream.upload(leaving.astype(np.uint8)), stream.allocate(batch.rows)
    stream.launch(flag_leaving, batch.rows, batch.rows, len(leaving), by_group, hashes, flags)
    return Words(*kept_rows(flags, batch.rows, stream))
