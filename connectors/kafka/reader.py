"""One run's view of a topic: where its partitions start and end, their readers, and its consumer group."""

import asyncio
import logging
import random
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace

import numpy as np

from streamgpu.connectors.kafka.client import io_thread
from streamgpu.connectors.kafka.client.cluster import EARLIEST, GROUP, LATEST, BrokerCoordinator, KafkaCluster
from streamgpu.connectors.kafka.client.errors import RetriableError
from streamgpu.connectors.kafka.client.position import (
    LogPosition,
    LostOffsetsError,
    check_not_truncated,
    out_of_range,
    parse_position,
)
from streamgpu.connectors.kafka.decoder import HOST_KERNELS, KafkaChunk, read_chunk
from streamgpu.connectors.kafka.fetcher import FetchBuffer, Fetcher
from streamgpu.connectors.kafka.formats.base import NoSampleError
from streamgpu.connectors.kafka.group import OffsetCommitter
from streamgpu.connectors.kafka.settings import ClientSettings, ReadOptions
from streamgpu.core.errors import ConnectorError
from streamgpu.core.spout import Partition, Position
from streamgpu.devices.cpu import CPU, HOST
from streamgpu.formats.kafka.index import MAX_OFFSET, USUAL_EXPANSION
from streamgpu.formats.messages import Messages

_WATCH_SECONDS = 1.0
_MESSAGES, _BYTES = 10_000, 16 << 20
"""For all partitions together."""
_PAUSE_SECONDS = 0.005
_log = logging.getLogger("streamgpu")


@dataclass(frozen=True)
class OffsetRange:
    """Where one partition's log begins and ends, and where the spout starts in it."""

    first: int
    start: int
    """Where the spout's `start` lies."""
    end: int
    """The last stable offset."""
    epoch: int | None
    """The leader epoch in which `end` was read."""


class TopicOffsets:
    """The offset range of each of a topic's partitions, new ones included. Its methods run on the I/O thread."""

    def __init__(self, cluster: KafkaCluster) -> None:
        self.ranges: dict[int, OffsetRange] = {}
        """Replaced and never changed, so that any thread may look."""
        self._cluster = cluster
        self.epoch_ends: dict[int, dict[int, int]] = {}
        """For the leader epochs that were asked about, where each ended in every partition."""

    async def add(self, numbers: Iterable[int], start: str | int, group: str | None = None) -> None:
        """`start` is "earliest", "latest" or epoch milliseconds. An offset of `group` comes before it."""
        numbers = sorted(numbers)
        firsts = await self._cluster.offsets(EARLIEST, numbers)
        ends = await self._cluster.offsets(LATEST, numbers)
        if isinstance(start, int):
            found = await self._cluster.offsets(start, numbers)
            starts = {number: ends[number] if found[number].offset < 0 else found[number] for number in numbers}
        else:
            starts = ends if start == "latest" else firsts
        added = {n: OffsetRange(firsts[n].offset, min(starts[n].offset, ends[n].offset), *ends[n]) for n in numbers}
        if group is not None:
            committed = await BrokerCoordinator(self._cluster, GROUP, group).ask(
                lambda connection: connection.committed_offsets(group, numbers), self._cluster.settings.retry_us
            )
            added |= {n: replace(added[n], start=min(offset, added[n].end)) for n, offset in committed.items()}
        self.ranges, self.epoch_ends = self.ranges | added, {}

    async def add_new(self) -> None:
        if new := self._cluster.leaders.keys() - self.ranges.keys():
            await self.add(new, "earliest")

    async def update_ends(self) -> None:
        ends = await self._cluster.offsets(LATEST, list(self.ranges))
        updated = {n: replace(self.ranges[n], end=end, epoch=epoch) for n, (end, epoch) in ends.items()}
        self.ranges, self.epoch_ends = self.ranges | updated, {}

    async def find_epoch_ends(self, epoch: int) -> dict[int, int]:
        """Ask about every partition at once, since most will have been read up to the same epoch."""
        ends = await self._cluster.epoch_ends(epoch, self.ranges)
        self.epoch_ends = self.epoch_ends | {epoch: ends}
        return ends

    async def watch(self) -> None:
        """Add new partitions for ever. It ends only with an error, such as that the topic was made again."""
        while True:
            # Another broker is tried after a failure. If none can be reached, it is for the fetches to say so.
            address = random.choice(self._cluster.brokers)
            with suppress(RetriableError):
                while True:
                    await asyncio.sleep(_WATCH_SECONDS)
                    with self._cluster.connections.lend(address) as connection:
                        await self._cluster.refresh_from(connection)
                    await self.add_new()


class TopicReader:
    """One run's view of a topic. Making one lists the topic. It keeps connections while a partition is open."""

    def __init__(self, settings: ClientSettings, options: ReadOptions) -> None:
        cluster = self._cluster = KafkaCluster(settings, create_topic=False)
        self._topic = settings.topic
        self._options = options
        self._start, self._bounded = options.start, options.bounded
        self._offsets = TopicOffsets(cluster)
        self._fetchers: list[Fetcher] = []
        self._groups: dict[str, OffsetCommitter] = {}
        self._lock = threading.Lock()
        io_thread.run(cluster.start(lambda: self._offsets.add(cluster.leaders, self._start, options.start_group)))

    @property
    def watching(self) -> bool:
        """Whether new partitions are being added to `names`."""
        return not self._bounded and bool(self._fetchers)

    @property
    def names(self) -> list[str]:
        return [str(number) for number in self._offsets.ranges]

    @property
    def leaders(self) -> dict[str, str]:
        return {str(number): leader.host for number, leader in self._cluster.leaders.items() if leader is not None}

    def position(self, offset: int, epoch: int | None = None) -> Position:
        return {"topic": self._topic, "topic_id": self._cluster.topic_id, "offset": offset, "leader_epoch": epoch}

    def first_position(self, name: str) -> Position:
        return self.position(self._range(name).first)

    def near_end(self, name: str, count: int) -> Position:
        """Return its start, or if that leaves fewer than `count` offsets, an earlier place."""
        offsets = self._range(name)
        return self.position(min(offsets.start, max(offsets.first, offsets.end - count)))

    def open(
        self, name: str, position: Position | None, buffer_bytes: int = sys.maxsize, group: str | None = None
    ) -> "PartitionReader":
        """`group`, if given, is told all the time how far the partition has been read."""
        stored = None if position is None else self._parse(position)
        self._range(name)
        number = int(name)
        if not self._bounded:
            self._bring_up_to_date(number)
        if stored is not None and self._options.skips_lost:
            stored = self._back_to_cut(number, stored)
        offsets = self._range(name)
        offset, epoch = stored or (offsets.start, offsets.epoch if offsets.start > offsets.first else None)
        if self._bounded and offset > offsets.end:  # Another process may have listed the topic later, and read further.
            io_thread.run(self._cluster.start(self._offsets.update_ends))
            if offset > (end := self._range(name).end):
                raise out_of_range(self._topic, number, offset, 0, end)
            offsets = self._range(name)
        if offset == offsets.end and (epoch is None or self._bounded):
            if epoch is not None and epoch != offsets.epoch:  # Nothing will be fetched, so no fetch will check this.
                check_not_truncated(self._topic, number, LogPosition(offset, epoch), self._epoch_ends(epoch)[number])
            epoch = offsets.epoch
        buffer = FetchBuffer(
            number, LogPosition(offset, epoch), offsets.end if self._bounded else MAX_OFFSET, offsets.end
        )
        if stored is None and offset == offsets.first and self._start != "latest" and not self._options.start_group:
            buffer.may_start_by = offsets.end
        with self._lock:
            # A request can name a partition only once, so a second reader of it needs connections of its own.
            fetcher = next((each for each in self._fetchers if number not in each.buffers and not each.error), None)
            if fetcher is None:
                self._fetchers.append(fetcher := Fetcher(self._cluster, self._options, buffer_bytes))
                if group is not None:
                    io_thread.post(fetcher.spawn, self._committer(group).follow(fetcher.offsets))
                if not self._bounded:
                    io_thread.post(fetcher.spawn, self._offsets.watch())
            fetcher.buffers = fetcher.buffers | {number: buffer}
            if offset < buffer.stop:
                io_thread.post(fetcher.add, buffer)
        return PartitionReader(self, fetcher, buffer)

    def commit(self, group: str, positions: Mapping[str, Position]) -> None:
        offsets = {int(name): self._parse(position).offset for name, position in positions.items()}
        io_thread.run(self._committer(group).commit(offsets))

    def release(self, fetcher: Fetcher, buffer: FetchBuffer) -> None:
        with self._lock:
            if fetcher.buffers.get(buffer.number) is not buffer:
                return
            fetcher.buffers = {number: other for number, other in fetcher.buffers.items() if other is not buffer}
            io_thread.post(fetcher.remove, buffer)
            if fetcher.buffers:
                return
            self._fetchers.remove(fetcher)
        io_thread.run(fetcher.close())

    def _committer(self, group: str) -> OffsetCommitter:
        return self._groups.get(group) or self._groups.setdefault(group, OffsetCommitter(self._cluster, group))

    def _back_to_cut(self, number: int, stored: LogPosition) -> LogPosition:
        """Return `stored`, or if the log has since lost its end, the offset from which it differs."""
        if stored.offset > self._offsets.ranges[number].end:
            io_thread.run(self._cluster.start(self._offsets.update_ends))
        offsets = self._offsets.ranges[number]
        try:
            cut = offsets.end
            if stored.epoch not in (None, offsets.epoch) and stored.offset > offsets.first:
                assert stored.epoch is not None
                cut = self._epoch_ends(stored.epoch)[number]
                check_not_truncated(self._topic, number, stored, cut)
            if stored.offset > offsets.end:
                raise out_of_range(self._topic, number, stored.offset, offsets.first, offsets.end)
        except LostOffsetsError as error:
            stored = LogPosition(max(offsets.first, min(cut, offsets.end)))
            _log.warning('%s Reading on from offset %d (if_lost="skip").', error.loss, stored.offset)
        return stored

    def _parse(self, position: Position) -> LogPosition:
        return parse_position(position, self._topic, self._cluster.topic_id)

    def _epoch_ends(self, epoch: int) -> dict[int, int]:
        known = self._offsets.epoch_ends.get(epoch)
        return known or io_thread.run(self._cluster.start(lambda: self._offsets.find_epoch_ends(epoch)))

    def _range(self, name: str) -> OffsetRange:
        if name.isdecimal() and int(name) not in self._offsets.ranges:  # Another process may have seen it first.
            io_thread.run(self._cluster.start(self._offsets.add_new))
        if not name.isdecimal() or int(name) not in self._offsets.ranges:
            raise ConnectorError(f'Kafka topic "{self._topic}" has no partition {name}.')
        return self._offsets.ranges[int(name)]

    def _bring_up_to_date(self, number: int) -> None:
        """This waits for the broker only as a run starts, and never for a partition that was found during one."""
        with self._lock:
            readers = [number in fetcher.buffers for fetcher in self._fetchers]
        if not readers:
            io_thread.run(self._cluster.start(self._offsets.update_ends))
        elif any(readers):  # A second run of the same spout, beside the first, has a start of its own.
            io_thread.run(
                self._cluster.start(lambda: self._offsets.add([number], self._start, self._options.start_group))
            )


class PartitionReader(Partition):
    """One partition of a topic, as the engine polls it. It only takes from the partition's `FetchBuffer`."""

    def __init__(self, topic: TopicReader, fetcher: Fetcher, buffer: FetchBuffer) -> None:
        self._topic = topic
        self._fetcher = fetcher
        self._buffer = buffer
        self._expansion: float = USUAL_EXPANSION

    def _note_expansion(self, expansion: float) -> None:
        self._expansion = max(expansion, USUAL_EXPANSION)

    def poll(self, max_bytes: int) -> KafkaChunk | None:
        """A chunk is smaller if the last one decompressed to more than was expected of it."""
        max_bytes = round(max_bytes * USUAL_EXPANSION / self._expansion)
        error = self._fetcher.error  # Seen first, so that all that was fetched before it is returned first.
        runs = self._fetcher.take(self._buffer, max_bytes)
        if not runs:
            if error is not None and not self.finished():
                raise error
            return None
        return KafkaChunk(self._buffer.number, self._buffer.taken_from, self._buffer.offset, runs, self._note_expansion)

    def position(self) -> Position:
        return self._topic.position(self._buffer.offset, self._buffer.epoch)

    def finished(self) -> bool:
        return self._buffer.offset >= self._buffer.stop

    def lag(self) -> int:
        return max(0, min(self._buffer.end, self._buffer.stop) - self._buffer.offset)

    def caught_up(self) -> bool:
        return self.finished() or self._buffer.caught_up

    def close(self) -> None:
        self._topic.release(self._fetcher, self._buffer)

    def notify_on_arrival(self, arrived: Callable[[], None]) -> bool:
        self._buffer.arrived = arrived
        return True


def sample_messages(settings: ClientSettings, start: str | int) -> list[tuple[bytes | None, bytes]]:
    """Return keys and values from where the spout will start, or from just before the end if it starts there."""
    CPU.prepare(HOST_KERNELS)
    topic = TopicReader(settings, ReadOptions(start, bounded=True))
    names = topic.names
    most, most_bytes = -(-_MESSAGES // len(names)), _BYTES // len(names)
    sample: list[tuple[bytes | None, bytes]] = []
    with ExitStack() as stack:
        partitions = [stack.enter_context(closing(topic.open(name, topic.near_end(name, most)))) for name in names]
        for partition in partitions:
            keys: list[bytes | None] = []
            values: list[bytes] = []
            while len(values) < most and sum(map(len, values)) < most_bytes and not partition.finished():
                if (chunk := partition.poll(most_bytes)) is None:
                    time.sleep(_PAUSE_SECONDS)
                    continue
                records = read_chunk(settings.topic, chunk, ["key"], HOST)
                messages = Messages(records.data, records.size, records.starts, records.lengths)
                rows = np.flatnonzero(records.lengths > 0)[: most - len(values)]
                keys += records.fields["key"].take(rows).to_pylist()
                values += messages.payloads(rows).to_pylist()
            sample += zip(keys, values, strict=True)
            partition.close()
    if not sample:
        raise NoSampleError(f'Kafka topic "{settings.topic}" has no message to infer columns from. Pass schema=.')
    return sample
