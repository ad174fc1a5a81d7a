"""Fetches a topic's partitions ahead of their readers, into bounded buffers."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from streamgpu.connectors.kafka.client import io_thread
from streamgpu.connectors.kafka.client.cluster import EARLIEST, LATEST, KafkaCluster
from streamgpu.connectors.kafka.client.errors import OFFSET_OUT_OF_RANGE, RetriableError, failure
from streamgpu.connectors.kafka.client.fetch import FetchCall, FetchedPartition
from streamgpu.connectors.kafka.client.position import LogPosition, LostOffsetsError, check_not_truncated, out_of_range
from streamgpu.connectors.kafka.client.router import BrokerRoutes, RequestRoute, RequestRouter
from streamgpu.connectors.kafka.settings import ReadOptions
from streamgpu.core.errors import ConnectorError, TransientError
from streamgpu.formats.json.decoder import PADDING
from streamgpu.formats.kafka.compression import MAX_PLAIN_BYTES
from streamgpu.formats.kafka.index import MAX_OFFSET, Batches, index_batches
from streamgpu.formats.kafka.table import BOUND, SIZE, WEIGHT

BUFFER_BYTES = 64 << 20
"""The most that is buffered, for all partitions together."""
_REPLY_BYTES = 8 << 20
_USUAL_FETCH_BYTES = 1 << 20
_MIN_FETCH_BYTES = 16 << 10
_OBJECT_BYTES = 1 << 10  # What a fetch costs to keep, beyond its data.

# A fetch waits at the broker for a message to arrive, and cannot be called back. So while some partition is left out
# and may soon want to join, fetches wait only briefly, and then longer for as long as nothing happens.
_MIN_WAIT_MS, _MAX_SHARED_WAIT_MS, _MAX_WAIT_MS = 2, 64, 500
_FRESH_SECONDS = 3 * _MAX_WAIT_MS / 1000  # How long the end offset that a broker reported is trusted.
_PAUSED_SECONDS = 3.0  # A partition that is not read for this long gives up its buffer to those that are.
_SAME_TOPIC_SECONDS = 0.1  # Less than it takes to delete a topic, make it again and refill it.
_LEADERS_ONLY_SECONDS = 30.0  # After a follower has failed. Its leader may go on naming it for about that long.
_BATCH_MARGIN, _BATCH_DECAY = 1.125, 0.9
_log = logging.getLogger("streamgpu")


class FetchBuffer(RequestRoute):
    """The record batches that have been fetched for a partition. The I/O thread fills it, and one reader empties it."""

    def __init__(self, number: int, start: LogPosition, stop: int, end: int) -> None:
        super().__init__(number)
        self.offset, self.epoch = start
        """Where the reader stands."""
        self.taken_from = self.offset
        """Where the batches that it took last begin for it. The first may also hold earlier records."""
        self.next_offset, self.next_epoch = start
        """Where the next fetch starts."""
        self.stop = stop
        self.end = end
        """The last stable offset, as last seen."""
        self.confirmed = MAX_OFFSET, 0.0
        """The partition's end with its open transactions, and when a fetch last said so."""
        self.may_start_by = 0
        """Until its first fetch, records below this offset may be deleted with no loss: they are older than the run."""
        self.asked_bytes = 0
        self.starved = False
        """Its reader has found it empty twice since its last fetch, and no partition was read in between."""
        self.empty_after: int | None = None
        """How many chunks had been taken from all partitions when it was last found empty."""
        self.left_out = False
        """Whether the last fetch left the partition out, so that its reader must wake the fetcher."""
        self.polled_at = time.monotonic()
        self.parked = False
        """Its buffer was taken away, and nothing is fetched until it is polled again."""
        self.arrived: Callable[[], None] = lambda: None
        """Called for the first fetch after its reader has found it empty."""
        self._awaited = False
        self._lock = threading.Lock()
        self._fetched: deque[tuple[Batches, int] | int] = deque()
        """Fetches with their bytes, and between them the offsets to skip to."""
        self._put_bytes = self._taken_bytes = 0

    @property
    def nbytes(self) -> int:
        return self._put_bytes - self._taken_bytes

    @property
    def caught_up(self) -> bool:
        """Rows in an open transaction are a backlog: were time to move on past them, they would come late."""
        high, seen_at = self.confirmed
        return self.offset >= high and self.backoff is None and time.monotonic() - seen_at < _FRESH_SECONDS

    def put(self, batches: Batches) -> None:
        nbytes = batches.data.size + batches.table.nbytes + _OBJECT_BYTES
        self._put_bytes += nbytes
        self._fetched.append((batches, nbytes))
        self._announce()

    def skip_to(self, offset: int) -> None:
        """Pass over deleted records. The reader follows once it has taken all that was fetched before them."""
        self.next_offset, self.next_epoch = offset, None
        self._fetched.append(offset)
        self._announce()

    def take(self, max_bytes: int) -> list[Batches]:
        with self._lock:
            self.asked_bytes, self.polled_at, self.parked = max_bytes, time.monotonic(), False
            self._awaited = True  # Before looking, so that a fetch which comes now is either seen or reported.
            while self._fetched and isinstance(skip := self._fetched[0], int):
                self.offset, self.epoch = min(skip, self.stop), None
                self._fetched.popleft()
            self.taken_from = self.offset
            if taken := self._take(max_bytes):
                self._awaited = False
                self.offset, self.epoch = min(taken[-1].next_offset, self.stop), taken[-1].leader_epoch(-1)
            return taken

    def park(self) -> None:
        """Forget what was fetched. No fetch for it may be under way."""
        with self._lock:
            self._fetched.clear()
            self._taken_bytes, self.parked = self._put_bytes, True
            self.next_offset, self.next_epoch = self.offset, self.epoch

    def _announce(self) -> None:
        if self._awaited:
            self._awaited = False
            self.arrived()

    def _take(self, max_bytes: int) -> list[Batches]:
        """Return whole fetches while they fit, or else the start of the first. A whole one is decoded with no copy."""
        taken: list[Batches] = []
        weight = bound = 0
        while self._fetched and not isinstance(fetch := self._fetched[0], int):
            batches, nbytes = fetch
            totals = batches.totals
            weight, bound = weight + totals[WEIGHT], bound + totals[BOUND]
            if weight > max_bytes or bound > MAX_PLAIN_BYTES:
                if taken:
                    break
                batches, rest = batches.cut(max_bytes)
                if rest is not None:
                    self._fetched[0] = rest, nbytes
                    return [batches]
            taken.append(batches)
            self._fetched.popleft()
            self._taken_bytes += nbytes
        return taken


class Fetcher(RequestRouter[FetchBuffer]):
    """The router that keeps each open partition's `FetchBuffer` filled, within `BUFFER_BYTES` for all of them."""

    def __init__(self, cluster: KafkaCluster, options: ReadOptions, buffer_bytes: int) -> None:
        """`buffer_bytes` may lower the bound."""
        super().__init__(cluster)
        self._buffer_bytes = min(buffer_bytes, BUFFER_BYTES)
        self.buffers: dict[int, FetchBuffer] = {}
        """Replaced and never changed, so that the readers' threads may do so."""
        self._chunks = 0
        self._full = False
        self._options = options
        self._batch_bytes = 0
        """About the size of the topic's larger record batches."""
        self._same_topic_until = self._leaders_only_until = 0.0

    def take(self, buffer: FetchBuffer, max_bytes: int) -> list[Batches]:
        """For a reader's thread."""
        was_parked = buffer.parked
        taken, was_starved = buffer.take(max_bytes), buffer.starved
        if taken:
            self._chunks += 1
            buffer.starved = False
        else:
            buffer.starved, buffer.empty_after = buffer.empty_after == self._chunks, self._chunks
        if (taken or was_parked or (buffer.starved and not was_starved)) and (buffer.left_out or self._full):
            io_thread.post(self._wake)
        return taken

    def offsets(self) -> dict[int, int]:
        """Return where each reader stands."""
        return {number: buffer.offset for number, buffer in self.buffers.items()}

    def retry(self, route: FetchBuffer, reason: str) -> None:
        if route.replica is not None:
            route.replica, self._leaders_only_until = None, time.monotonic() + _LEADERS_ONLY_SECONDS
        super().retry(route, reason)

    async def choose(self, broker: BrokerRoutes[FetchBuffer]) -> list[FetchBuffer]:
        while True:
            # Each partition has a share, but a batch comes whole however large it is, so the total is checked too.
            # Even then a starved partition is served: the others may not be read until it has moved on.
            if self._is_full() and any(buffer.starved for buffer in broker.routes.values()):
                self._park_paused()
            full = self._full = self._is_full()
            chosen, room = [], _REPLY_BYTES
            for buffer in broker.routes.values():
                has_backlog = buffer.next_offset < buffer.end
                if has_backlog and room <= 0:  # The reply would have nothing for it, and it is earlier in the next.
                    continue
                buffer.left_out = True  # Before looking, so that a reader who makes room now is sure to wake us.
                if buffer.parked:
                    continue
                if (buffer.starved and buffer.nbytes == 0) if full else buffer.nbytes < 2 * self._fetch_bytes(buffer):
                    buffer.left_out = buffer.starved = False
                    chosen.append(buffer)
                    room -= has_backlog * max(self._fetch_bytes(buffer), self._batch_bytes)
            if chosen:
                return chosen
            await broker.rest()

    async def exchange(self, broker: BrokerRoutes[FetchBuffer], routes: list[FetchBuffer]) -> None:
        all_in = len(routes) == len(broker.routes)
        wait_ms = min(_MIN_WAIT_MS << min(broker.quiet_rounds, 16), _MAX_WAIT_MS if all_in else _MAX_SHARED_WAIT_MS)
        broker.quiet_rounds += 1
        # The broker fills its reply in the order of the request, and sends a batch that is over the size asked for
        # only to the first partition with data. A share below that size would so get one batch for each round trip.
        whole = min(round(self._batch_bytes * _BATCH_MARGIN), _REPLY_BYTES)
        wanted = [(buffer.number, buffer.next_offset, max(self._fetch_bytes(buffer), whole)) for buffer in routes]
        buffers, first = {buffer.number: buffer for buffer in routes}, True
        rack = self._options.rack if time.monotonic() >= self._leaders_only_until else ""
        request = FetchCall(self._topic, self.cluster.topic_id, wanted, _REPLY_BYTES, wait_ms, PADDING, rack)
        reply = await broker.connection.fetch(request)
        if any(fetched.size for fetched in reply):
            self._batch_bytes = round(self._batch_bytes * _BATCH_DECAY)
            if request.topic_id and not request.by_id:
                await self._check_same_topic(broker)
        for fetched in reply:
            buffer = buffers[fetched.partition]
            if buffer.broker is broker:  # Else it was closed meanwhile.
                try:
                    await self._receive(broker, buffer, fetched, first)
                    if buffer.broker is broker:
                        self._reroute(broker, buffer, fetched.replica)
                    buffer.backoff = None
                except RetriableError as error:
                    if buffer.broker is broker:
                        self.retry(buffer, str(error))
                except LostOffsetsError as error:
                    if not self._options.skips_lost:
                        raise
                    # The log was cut. A reader cannot go back over offsets that it has returned, but a new one can.
                    raise TransientError(f"{error.loss} The next run reads on from where it was cut.") from None
            first = first and fetched.size == 0
        if not all_in and not first:
            broker.quiet_rounds = 0

    def _reroute(self, broker: BrokerRoutes[FetchBuffer], buffer: FetchBuffer, preferred: int | None) -> None:
        """Move a partition to the replica that its leader prefers, or away from one that is no longer fit to serve it.

        A broker that has lost the lead, or has fallen behind, still answers fetches, with less than the whole log.
        """
        in_sync, here = self.cluster.in_sync.get(buffer.number, {}), broker.connection.address
        if preferred is not None:
            if preferred not in in_sync:
                raise RetriableError(f"its leader prefers broker {preferred}, which is not known to be in sync")
            buffer.replica = in_sync[preferred]
        elif buffer.replica is not None and buffer.replica not in in_sync.values():
            buffer.replica = None
        if (buffer.replica or self.cluster.leaders.get(buffer.number) or here) != here:
            self.remove(buffer)
            self.add(buffer)

    async def _check_same_topic(self, broker: BrokerRoutes[FetchBuffer]) -> None:
        """After a fetch by name, which would also be answered from a new topic of that name."""
        if (now := time.monotonic()) > self._same_topic_until:
            await self.cluster.refresh_from(broker.connection)
            self._same_topic_until = now + _SAME_TOPIC_SECONDS

    def _is_full(self) -> bool:
        return sum(buffer.nbytes for buffer in self.buffers.values()) >= self._buffer_bytes

    def _park_paused(self) -> None:
        """Free the buffers of paused partitions. Otherwise the active ones would get a fetch only when empty."""
        paused_before = time.monotonic() - _PAUSED_SECONDS
        for buffer in self.buffers.values():
            all_fetched = buffer.next_offset >= buffer.stop
            if buffer.nbytes and buffer.polled_at < paused_before and (buffer.left_out or all_fetched):
                buffer.park()
                buffer.left_out = True
                if buffer.broker is None:
                    self.add(buffer)

    def _wake(self) -> None:
        for broker in self._brokers.values():
            broker.woken.set()

    def _fetch_bytes(self, buffer: FetchBuffer) -> int:
        """Two fetches may wait while a third arrives. One that is as large as a chunk needs no merging."""
        share = self._buffer_bytes // (3 * max(1, len(self.buffers)))
        return max(min(max(buffer.asked_bytes, _USUAL_FETCH_BYTES), share, _REPLY_BYTES), _MIN_FETCH_BYTES)

    async def _receive(
        self, broker: BrokerRoutes[FetchBuffer], buffer: FetchBuffer, fetched: FetchedPartition, first: bool
    ) -> None:
        """`first` tells that no partition before it in the reply had data."""
        if fetched.error == OFFSET_OUT_OF_RANGE:
            await self._find_in_range(broker, buffer)
            return
        if fetched.error:
            raise failure(fetched.error, f'read partition {buffer.number} of topic "{self._topic}"')
        if fetched.replica is not None:
            return
        buffer.end, buffer.may_start_by = max(buffer.end, fetched.end), 0
        buffer.confirmed = max(buffer.end, fetched.high), time.monotonic()
        if fetched.data is None:
            if fetched.high <= buffer.next_offset < buffer.stop < MAX_OFFSET:  # A new leader may say so for a moment.
                raise RetriableError(
                    f"it was truncated to offset {fetched.high}, and ended at {buffer.stop} as the run began"
                )
            return
        batches, problem = index_batches(fetched.data, fetched.size, buffer.next_offset, buffer.stop, fetched.aborted)
        if batches is not None:
            if buffer.next_epoch is not None and batches.leader_epoch(0) != buffer.next_epoch:
                ends = await self.cluster.epoch_ends(buffer.next_epoch, [buffer.number])
                if buffer.broker is not broker:
                    return
                reached = LogPosition(buffer.next_offset, buffer.next_epoch)
                check_not_truncated(self._topic, buffer.number, reached, ends[buffer.number])
            buffer.next_offset, buffer.next_epoch = batches.next_offset, batches.leader_epoch(-1)
            buffer.put(batches)
            self._batch_bytes = max(self._batch_bytes, batches.totals[SIZE] // len(batches.table))
            broker.routes[buffer.number] = broker.routes.pop(buffer.number)  # To the back, for fairness.
            if buffer.nbytes >= 2 * self._fetch_bytes(buffer):
                broker.quiet_rounds = 0
        if problem:
            where = f'offset {buffer.next_offset} of partition {buffer.number} of Kafka topic "{self._topic}"'
            raise ConnectorError(f"Cannot read {where}: {problem}.")
        if batches is None and first:
            raise RetriableError(f"the broker sends no whole record batch at offset {buffer.next_offset}")
        if buffer.next_offset >= buffer.stop:
            self.remove(buffer)

    async def _find_in_range(self, broker: BrokerRoutes[FetchBuffer], buffer: FetchBuffer) -> None:
        """After an answer that the offset is out of range: move on to the log's start if that is allowed, or raise."""
        offset, number = buffer.next_offset, buffer.number
        start, end = [(await self.cluster.offsets(edge, [number]))[number].offset for edge in (EARLIEST, LATEST)]
        if start <= offset <= end:
            raise RetriableError(
                f"the broker at {broker.connection.address} lacks offset {offset}, which its leader has"
            )
        if offset > end or start > buffer.may_start_by:
            error = out_of_range(self._topic, number, offset, start, end)
            if offset > end or not self._options.skips_lost:
                raise error
            _log.warning('%s Going on without them (if_lost="skip").', error.loss)
        if buffer.broker is broker:
            buffer.skip_to(start)
            if start >= buffer.stop:
                self.remove(buffer)
