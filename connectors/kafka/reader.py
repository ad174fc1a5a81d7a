"""One run's view of a topic: where its partitions start and end, and their readers."""

import threading

from streamgpu.connectors.kafka import io_thread
from streamgpu.connectors.kafka.cluster import EARLIEST, LATEST, Cluster
from streamgpu.connectors.kafka.decoder import KafkaChunk
from streamgpu.connectors.kafka.fetcher import Fetcher, Inbox, out_of_range
from streamgpu.connectors.kafka.settings import Settings
from streamgpu.core.spout import Partition
from streamgpu.formats.kafka.index import MAX_OFFSET
from streamgpu.formats.kafka.table import SIZE


class TopicReader:
    """Making one lists the topic. It holds connections only while a partition is open."""

    def __init__(self, settings: Settings, start: str | int, bounded: bool) -> None:
        """`start` is "earliest", "latest" or epoch milliseconds."""
        self._cluster = Cluster(settings, create_topic=False)
        self._bounded = bounded
        self._fetchers: list[Fetcher] = []
        self._lock = threading.Lock()
        self.starts, self._ends = io_thread.run(self._cluster.start(lambda: self._list(start)))

    def open(self, number: int, offset: int | None) -> "PartitionReader":
        offset, end = self.starts[number] if offset is None else offset, self._ends[number]
        if self._bounded and offset > end:
            raise out_of_range(self._cluster.settings.topic, number, offset, 0, end)
        inbox = Inbox(number, offset, end if self._bounded else MAX_OFFSET, end)
        with self._lock:
            # A request can name a partition only once, so a second reader of it needs connections of its own.
            fetcher = next((each for each in self._fetchers if number not in each.inboxes and not each.error), None)
            if fetcher is None:
                self._fetchers.append(fetcher := Fetcher(self._cluster))
            fetcher.inboxes = fetcher.inboxes | {number: inbox}
            if offset < inbox.stop:
                io_thread.post(fetcher.add, inbox)
        return PartitionReader(self, fetcher, inbox, offset)

    def release(self, fetcher: Fetcher, inbox: Inbox) -> None:
        with self._lock:
            if fetcher.inboxes.get(inbox.number) is not inbox:
                return
            fetcher.inboxes = {number: other for number, other in fetcher.inboxes.items() if other is not inbox}
            io_thread.post(fetcher.remove, inbox)
            if fetcher.inboxes:
                return
            self._fetchers.remove(fetcher)
        io_thread.run(fetcher.close())

    async def _list(self, start: str | int) -> tuple[dict[int, int], dict[int, int]]:
        numbers = sorted(self._cluster.leaders)
        ends = await self._cluster.offsets(LATEST, numbers)
        if start == "latest":
            return {number: ends[number] for number in numbers}, ends
        found = await self._cluster.offsets(start if isinstance(start, int) else EARLIEST, numbers)
        return {
            number: ends[number] if found[number] < 0 else min(found[number], ends[number]) for number in numbers
        }, ends


class PartitionReader(Partition):
    """Its position is the next offset to read."""

    def __init__(self, topic: TopicReader, fetcher: Fetcher, inbox: Inbox, offset: int) -> None:
        self._topic = topic
        self._fetcher = fetcher
        self._inbox = inbox
        self._offset = offset

    def poll(self, max_bytes: int) -> KafkaChunk | None:
        error = self._fetcher.error  # Seen first, so that all that was fetched before it is returned first.
        runs = self._fetcher.take(self._inbox, max_bytes)
        if not runs:
            if error is not None and not self.finished():
                raise error
            return None
        first, self._offset = self._offset, min(runs[-1].next_offset, self._inbox.stop)
        return KafkaChunk(self._inbox.number, first, self._offset, runs, sum(run.totals[SIZE] for run in runs))

    def position(self) -> int:
        return self._offset

    def finished(self) -> bool:
        return self._offset >= self._inbox.stop

    def lag(self) -> int:
        return max(0, min(self._inbox.end, self._inbox.stop) - self._offset)

    def close(self) -> None:
        self._topic.release(self._fetcher, self._inbox)
