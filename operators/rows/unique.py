"""Drops a row if one of its key was kept a short time before it. Rows are judged in event order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from streamgpu.columns.batch import TIME, Batch
from streamgpu.core.time import AFTER_ALL_US, format_duration
from streamgpu.devices.base import Lane
from streamgpu.kernels.kernel import Kernel, kernel
from streamgpu.kernels.lang import INT_MAX, INT_MIN, Bytes, Longs, thread_count, thread_index
from streamgpu.operators.rows.carried import Carried, Source, listed, stable_names
from streamgpu.operators.rows.keeping import InOrderKeeper, Keeper, KeepingSpec, Parts, Settings
from streamgpu.operators.spec import Site, Use
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.rows.sorting import segments_of
from streamgpu.state.rows.words import Words, allocated, picked, put, where, words_of

_SEEN, _KEPT_AT, _STATE_WORDS = range(3)


@kernel
def judge_repeats(
    segments: int,
    starts: Longs,
    order: Longs,
    ids: Longs,
    times: Longs,
    within: int,
    state: Longs,
    width: int,
    keep: Bytes,
) -> None:
    for segment in range(thread_index(), segments, thread_count()):
        key = ids[order[starts[segment]]] * width
        for at in range(starts[segment], starts[segment + 1]):
            row = order[at]
            keep[row] = state[key + _SEEN] == 0 or times[row] - state[key + _KEPT_AT] >= within
            if keep[row]:
                state[key + _SEEN], state[key + _KEPT_AT] = 1, times[row]


@dataclass(frozen=True)
class Unique(KeepingSpec):
    source: Source
    within_us: int | None

    kind = "unique"

    def __post_init__(self) -> None:
        object.__setattr__(self, "needs_time", self.source.timed)

    def carried(self, use: Use) -> Sequence[Carried]:
        return [self.source.carried(use, order=True)]

    def settings(self, use: Use) -> Settings:
        return {"keys": stable_names(self.source.keys), "bound": [self._bound()]}

    def parts(self, use: Use) -> Parts:
        (carried,) = self.carried(use)
        kept = pa.schema(carried.schema.field(name) for name in (*carried.keys, TIME))
        return {"waiting": (carried.schema, carried.keys), "kept": (kept, carried.keys)}

    def summary(self) -> str:
        return f"keep the first row by {listed(self.source.keys)}, {self._bound()}"

    def own_kernels(self, use: Use) -> list[Kernel]:
        return [judge_repeats]

    def operator(self, use: Use, site: Site) -> Keeper:
        return _Deduplicator(self, use, site.lane)

    def _bound(self) -> str:
        return "for ever" if self.within_us is None else f"within {format_duration(self.within_us)}"


class _Deduplicator(InOrderKeeper):
    def __init__(self, spec: Unique, use: Use, lane: Lane) -> None:
        super().__init__(spec, use, lane, spec.within_us)
        self._keys = KeyIndex(self._carried.key_schema(), lane, state_words=_STATE_WORDS)

    @property
    def state_bytes(self) -> int:
        return self._waiting.held_bytes + self._keys.held_bytes

    def _sweep(self) -> None:
        self._keys.keep(self._live())

    def _handle(self, batch: Batch) -> Batch:
        lane, carried, store = self._lane, self._carried, self._keys.keys
        ids, keep = self._keys.add(carried.keys_of(batch)), lane.allocate(batch.rows)
        groups = segments_of(ids, lane)
        rows = groups.starts.buffer, groups.order.buffer, ids.buffer, words_of(batch, TIME, lane).buffer
        state = store.spare(0).buffer, store.width
        lane.launch(judge_repeats, groups.count, groups.count, *rows, self._memory_us or INT_MAX, *state, keep)
        return Batch(batch.rows, carried.renamed(batch) | batch.select(carried.passed).columns, keep)

    def _live(self) -> Words:
        if self._watermark_us == AFTER_ALL_US:
            return allocated(0, self._lane)
        least_us = INT_MIN if self._memory_us is None else self._watermark_us - self._memory_us + 1
        return where(self._keys.keys.spare(_KEPT_AT), self._lane, least_us)

    def _save(self, part: str) -> Iterator[Batch]:
        if part == "waiting":
            yield from self._waiting.peek()
            return
        store = self._keys.keys
        for ids in store.pieces(self._live()):
            columns = dict(zip(self._carried.keys, store.take(ids).columns.values(), strict=True))
            yield Batch(ids.count, columns | {TIME: picked(store.spare(_KEPT_AT), ids, self._lane).column})

    def _load(self, part: str, batches: Iterator[Batch]) -> None:
        lane, store = self._lane, self._keys.keys
        for batch in batches:
            if part == "waiting":
                self._waiting.add(batch)
            else:
                ids = self._keys.add(self._carried.keys_of(batch))
                put(store.spare(_SEEN), ids, 1, lane)
                put(store.spare(_KEPT_AT), ids, words_of(batch, TIME, lane), lane)
