"""Bounded channels, and the gate that merges those into one task.

A channel leads from all of a stage's tasks on one worker, which share an `Outlet`, to one task of the next stage.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import pyarrow as pa

from streamgpu.checkpoints.uploader import StateUploader
from streamgpu.columns.batch import Batch
from streamgpu.columns.concat import BatchBuffers, concatenate
from streamgpu.columns.sizes import plain_bytes
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US
from streamgpu.devices.base import DeviceStream
from streamgpu.devices.cpu import HOST

INPUT_GATE_BYTES = 8 << 20
_MIN_CHANNEL_BYTES = 256 << 10
_OVERHEAD_BYTES = 2048  # Of a batch's Python objects, so that tiny batches are bounded too.
_SMALL_BYTES = 64 << 10
_MERGED_ARROW_BYTES = 1 << 20
_RIPE_SHARE = 2
"""A channel is ripe when it is half full: it then has a whole batch's work, and its senders have yet to pause."""
_LARGE_ROWS = 1 << 15
"""To copy so many rows costs about what a batch's Python does, so nothing is saved by merging them."""
_REST_TURNS = 4
"""An emptied channel is passed over only so often, or a busy neighbour would hold its rows and watermarks up."""
_LONG_QUEUE = 16
"""Whole batches on a device are merged only once so many messages wait, so that most jobs never need the kernel."""

Wake = Callable[[], None]
Lock = AbstractContextManager[object]


@dataclass(slots=True)
class Data:
    """A batch on its way to one task or several, with the bytes that it counts for against channels' limits."""

    batch: pa.RecordBatch | Batch
    nbytes: int
    read_at: float = 0.0
    """When a spout read the rows that it comes from, in seconds since the epoch, or 0. It only measures latency."""
    is_merged: bool = False
    """Whether a gate has joined it from several batches on a device."""
    form: object = field(default=None, compare=False, repr=False)
    """Equal for batches that can be merged. It is worked out by the first receiver that needs it."""
    buffers: BatchBuffers | None = field(default=None, compare=False, repr=False)

    @property
    def rows(self) -> int:
        return self.batch.rows if isinstance(self.batch, Batch) else int(self.batch.num_rows)

    @staticmethod
    def of(batch: pa.RecordBatch | Batch, read_at: float = 0.0) -> "Data":
        """Arrow counts for its plain size too, since small batches are merged and their receiver may expand them."""
        nbytes = batch.nbytes if isinstance(batch, Batch) else plain_bytes(batch)
        return Data(batch, nbytes + _OVERHEAD_BYTES, read_at)


@dataclass(frozen=True, slots=True)
class Watermark:
    """A promise that no later row on this channel has an earlier time. After `AFTER_ALL_US` only barriers come."""

    time_us: int
    latest_us: int = BEFORE_ALL_US
    """With `AFTER_ALL_US`: the latest event time that any spout upstream read. Timers run on to there."""
    read_at: float = field(default=0.0, compare=False)
    """As for `Data`: the latency of a window's results counts from the row that closed it."""


@dataclass(frozen=True, slots=True)
class Barrier:
    """A marker that cuts every channel at the same point of the input, for a checkpoint or a rescale."""

    number: int
    last: bool = False
    """Whether it ends every task."""
    saves: bool = True
    """Whether it belongs to a checkpoint."""
    moves: bool = False
    """Whether it ends an epoch for a rescale, and so ends every channel."""
    complete: bool = False
    """Whether it is the last, and the job has read all its input or has been drained."""
    uploader: StateUploader | None = None
    """Where tasks write their state for a savepoint of a job that has no store."""


Message = Data | Watermark | Barrier
Share = tuple[Data, int, int, int]
"""One receiver's range of a batch: the first row, the count of rows, and the bytes that they count for.

It is a plain tuple because there is one for each batch and receiver, and making it must not cost a call.
"""

ChannelId = tuple[int, int, str, int]
"""The epoch, the exchange's number, the sending worker, and the receiving subtask."""


@dataclass(frozen=True, slots=True)
class Envelope:
    """A message on its way to a channel on another worker."""

    channel: ChannelId
    message: Message


@dataclass(frozen=True, slots=True)
class Credit:
    """Flow control between workers: the receiver has taken `nbytes`, and will let `limit_bytes` wait."""

    channel: ChannelId
    nbytes: int
    limit_bytes: int


class Room:
    """The channels of one outlet that are full. Its senders pause while there are any."""

    def __init__(self, wake_senders: Sequence[Wake]) -> None:
        self.full: set[Channel | RemoteChannel] = set()
        self.stalls = 0
        """How often the channels have had room again after being full."""
        self._wake_senders = wake_senders

    def review(self, channel: "Channel | RemoteChannel") -> None:
        """Note that a channel's bytes or limit have changed. The caller holds the channel's lock."""
        if channel.full:
            self.full.add(channel)
        elif channel in self.full:
            self.full.remove(channel)
            if not self.full:
                self.stalls += 1
                self.wake_senders()

    def wake_senders(self) -> None:
        for wake in self._wake_senders:
            wake()


class Channel:
    """An ordered queue into an `InputGate`. If its senders are on another worker, this is the far end.

    Putting never waits. The senders stop making output while the channel is `full`, and are woken when it has room.
    """

    credit: Callable[[int, int], None] | None = None
    """Tells senders on another worker how many bytes were taken, and how many may wait."""

    def __init__(self, input_gate: "InputGate", input: int, room: Room, fragmented: bool) -> None:
        self.input_gate = input_gate
        self.input = input
        """Which of the receiver's inputs it carries."""
        self.room = room
        self.fragmented = fragmented
        """Whether its exchange cuts batches up, or has many senders, so that it pays to let shares gather."""
        self.messages: deque[Share | Watermark | Barrier] = deque()
        self.nbytes = self.taken_bytes = 0
        self.watermark_us = BEFORE_ALL_US
        self.at_barrier = False
        self.rests = 0
        """For how many turns new shares are left to gather, after it was emptied. A pause of the task ends that."""

    @property
    def limit_bytes(self) -> int:
        return self.input_gate.channel_bytes

    @property
    def full(self) -> bool:
        return self.nbytes >= self.input_gate.channel_bytes

    def rest_if_empty(self) -> None:
        self.rests = _REST_TURNS if self.fragmented and not self.messages else 0

    def put(self, message: Message) -> None:
        with self.input_gate.lock:
            if isinstance(message, Data):
                put_shares([self], message, [(0, 0, message.rows)])
            else:
                put_signal([self], message)


SendRemote = Callable[[str, Envelope | Credit], None]
"""Sends to the executor on the named worker, in order, and never waits."""


class RemoteChannel:
    """The sending end of a channel to another worker.

    Credits bound what is in flight, so the transport never waits, and a full channel cannot delay another's barrier.
    """

    def __init__(self, id: ChannelId, worker: str, send: SendRemote, room: Room, lock: Lock) -> None:
        self._id = id
        self._worker = worker
        self._send = send
        self._room = room
        self._lock = lock
        self.limit_bytes = _MIN_CHANNEL_BYTES
        self.nbytes = 0
        """Sent, and not yet taken by the receiving task."""

    @property
    def full(self) -> bool:
        return self.nbytes >= self.limit_bytes

    def send(self, message: Message) -> None:
        """The caller holds the lock."""
        if isinstance(message, Data):
            self.nbytes += message.nbytes
            self._room.review(self)
        self._send(self._worker, Envelope(self._id, message))

    def credit(self, credit: Credit) -> None:
        with self._lock:
            self.nbytes -= credit.nbytes
            self.limit_bytes = credit.limit_bytes
            self._room.review(self)


OutputChannel = Channel | RemoteChannel
"""What an outlet puts its messages in."""
TaskRanges = Sequence[tuple[int, int, int]]
"""For each task that gets some of a batch: its number, the first row and the count of rows."""


def put_shares(channels: Sequence[OutputChannel], data: Data, ranges: TaskRanges) -> None:
    """Give tasks their ranges of a batch. The caller holds the lock.

    A range keeps the whole batch alive, so it counts for no less than an even share. This loop runs for each pair of a
    sender and a receiver, so within a worker it calls nothing, unless a task must be woken.
    """
    rows_in_all, least_bytes = data.rows, data.nbytes // len(ranges)
    for task, first, rows in ranges:
        channel = channels[task]
        if isinstance(channel, RemoteChannel):
            channel.send(data if rows == rows_in_all else Data.of(data.batch.slice(first, rows), data.read_at))
            continue
        gate, nbytes = channel.input_gate, max(data.nbytes * rows // max(rows_in_all, 1), least_bytes, _OVERHEAD_BYTES)
        channel.messages.append((data, first, rows, nbytes))
        channel.nbytes += nbytes
        gate.nbytes += nbytes
        if channel.nbytes >= gate.channel_bytes:
            channel.room.full.add(channel)
        if _RIPE_SHARE * channel.nbytes >= gate.channel_bytes:
            channel.rests = 0
            if gate.urgency < _NOW:
                gate.alert(_NOW)
        elif gate.urgency < (urgency := _SOON if channel.fragmented else _NEXT):
            gate.alert(urgency)


def put_signal(channels: Sequence[OutputChannel], signal: Watermark | Barrier) -> None:
    """Give every task a watermark or a barrier. The caller holds the lock."""
    time_us = signal.time_us if isinstance(signal, Watermark) else None
    for channel in channels:
        if isinstance(channel, RemoteChannel):
            channel.send(signal)
            continue
        gate, messages = channel.input_gate, channel.messages
        if time_us is not None and messages and isinstance(messages[-1], Watermark):
            messages.pop()
        messages.append(signal)
        if time_us is None or time_us == AFTER_ALL_US:
            channel.rests = 0
            gate.alert(_NOW)
        elif time_us >= gate.due_us and gate.urgency < (urgency := _SOON if channel.fragmented else _NEXT):
            gate.alert(urgency)


_UNALERTED, _SOON, _NEXT, _NOW = range(4)


class InputGate:
    """The set of channels into one task. It merges their batches and watermarks, and aligns their barriers.

    A step costs the task the same Python however few rows it takes. So the task is woken at once only for a barrier or
    a ripe channel. A smaller batch waits for its sender's step to end, and fragments wait for others to join them.
    """

    def __init__(self, wake: Wake, wake_soon: Callable[[bool], None], lock: Lock | None = None) -> None:
        """`wake_soon` is told whether the task may linger. All the channels of one worker share a lock."""
        self._wake, self._wake_soon = wake, wake_soon
        self.lock = lock or threading.Lock()
        self.stream: DeviceStream = HOST
        """The task's, on which batches are merged."""
        self.nbytes = 0
        self.channel_bytes = INPUT_GATE_BYTES
        self.due_us = BEFORE_ALL_US
        """The least watermark that is worth waking the task for."""
        self.urgency = _UNALERTED
        """How the task has been woken since it last found nothing to take."""
        self._channels: deque[Channel] = deque()
        self._watermark_us = self._latest_us = BEFORE_ALL_US
        self._risen: Watermark | None = None
        self._barrier: Barrier | None = None

    def connect(self, input: int, room: Room, fragmented: bool) -> Channel:
        self._channels.append(Channel(self, input, room, fragmented))
        self.channel_bytes = max(_MIN_CHANNEL_BYTES, INPUT_GATE_BYTES // len(self._channels))
        return self._channels[-1]

    def start_from(self, watermark: Watermark) -> None:
        """Go on from the watermark of an earlier epoch, so that only a later watermark comes out."""
        self._watermark_us, self._latest_us = watermark.time_us, watermark.latest_us

    def limit(self, nbytes: float) -> None:
        """Bound the bytes that wait for the task. A slow task gets less, since a barrier waits behind all of them."""
        with self.lock:
            self.channel_bytes = max(_SMALL_BYTES, int(min(nbytes, INPUT_GATE_BYTES)) // max(len(self._channels), 1))
            for channel in self._channels:
                if channel.nbytes:
                    channel.room.review(channel)

    def alert(self, urgency: int) -> None:
        self.urgency = urgency
        if urgency == _NOW:
            self._wake()
        else:
            self._wake_soon(urgency == _SOON)

    def mark(self) -> Callable[[], bool]:
        """Return a function that says whether every batch that is in the channels now has been taken."""
        with self.lock:
            marks = [(channel, channel.taken_bytes + channel.nbytes) for channel in self._channels]
            for channel in self._channels:
                channel.rests = 0
        return lambda: all(channel.taken_bytes >= mark for channel, mark in marks)

    def take(self) -> tuple[Message, int] | None:
        """Return the next message and the input that it came from, serving the channels in turn.

        A watermark comes out when the least of all channels rises. A barrier comes out once, when every channel
        has reached it; until then, nothing behind it is taken. After None, the task is woken when there is more.
        """
        with self.lock:
            taken = self._next()
            if taken is None:
                self._end_round()
                return None
            message, channel = taken
            if not isinstance(message, tuple):
                return message, channel.input
            shares, nbytes = self._take_shares(message, channel)
            channel.nbytes -= nbytes
            channel.taken_bytes += nbytes
            self.nbytes -= nbytes
            channel.room.review(channel)
        if channel.credit is not None:
            channel.credit(nbytes, self.channel_bytes)
        batch = _merged(shares, self.stream)
        return Data(batch, nbytes, message[0].read_at, len(shares) > 1 and isinstance(batch, Batch)), channel.input

    def _next(self) -> tuple[Share | Watermark | Barrier, Channel] | None:
        channels = self._channels
        for _ in range(len(channels) if self._risen is None else 0):
            channel = channels[0]
            channels.rotate(-1)
            if channel.rests and channel.messages:
                channel.rests -= 1
                continue
            while channel.messages and not channel.at_barrier:
                message = channel.messages.popleft()
                if isinstance(message, tuple):
                    return message, channel
                if isinstance(message, Barrier):
                    channel.at_barrier, self._barrier = True, message
                    continue
                self._advance(channel, message)
                channel.rest_if_empty()
                if self._risen is not None:
                    break
            if self._risen is not None:
                break
        if self._risen is not None:
            risen, self._risen = self._risen, None
            return risen, channels[0]
        if self._barrier is not None and all(channel.at_barrier for channel in channels):
            barrier, self._barrier = self._barrier, None
            for channel in channels:
                channel.at_barrier = False
            return barrier, channels[0]
        return None

    def _advance(self, channel: Channel, watermark: Watermark) -> None:
        channel.watermark_us = watermark.time_us
        self._latest_us = max(self._latest_us, watermark.latest_us)
        if (least_us := min([each.watermark_us for each in self._channels])) > self._watermark_us:
            self._watermark_us = least_us
            self._risen = Watermark(least_us, self._latest_us, watermark.read_at)

    def _end_round(self) -> None:
        self.urgency = _UNALERTED
        for channel in self._channels:
            if channel.messages and not channel.at_barrier:
                self.alert(_SOON)
            channel.rests = 0

    def _take_shares(self, first: Share, channel: Channel) -> tuple[list[Share], int]:
        """Also take the small shares that wait behind `first`. They may overtake a watermark, which makes it later."""
        shares, messages, overtaken = [first], channel.messages, None
        data, _, rows, nbytes = first
        if isinstance(data.batch, Batch):
            merges = channel.fragmented or len(messages) > _LONG_QUEUE
            most_rows, most_bytes = _LARGE_ROWS * merges, self.channel_bytes
            enough_bytes = self.channel_bytes // _RIPE_SHARE
        else:
            most_rows, most_bytes = _LARGE_ROWS, _MERGED_ARROW_BYTES // 2 if channel.fragmented else _SMALL_BYTES
            enough_bytes = min(self.channel_bytes, _MERGED_ARROW_BYTES)
        while messages and rows <= most_rows and first[3] <= most_bytes:
            message = messages[0]
            if isinstance(message, Watermark):
                overtaken = message
            elif isinstance(message, Barrier) or nbytes >= enough_bytes:
                break
            else:
                other, _, other_rows, other_bytes = message
                if other_rows > most_rows or other_bytes > most_bytes:
                    break
                if (other.form or _form_of(other)) != (data.form or _form_of(data)):
                    break
                shares.append(message)
                nbytes += other_bytes
            messages.popleft()
        if overtaken is not None:
            self._advance(channel, overtaken)
        channel.rest_if_empty()
        return shares, nbytes


def _form_of(data: Data) -> object:
    if isinstance(data.batch, Batch):
        data.buffers = BatchBuffers.of(data.batch)
        data.form = data.buffers.form if data.buffers else object()
    else:
        data.form = [data.batch.schema]
    return data.form


def _merged(shares: Sequence[Share], stream: DeviceStream) -> pa.RecordBatch | Batch:
    data, first, rows, _ = shares[0]
    if len(shares) == 1:
        return data.batch if rows == data.rows else data.batch.slice(first, rows)
    if isinstance(data.batch, Batch):
        return concatenate([(each.buffers, first, rows) for each, first, rows, _ in shares if each.buffers], stream)
    return pa.concat_batches([each.batch.slice(first, rows) for each, first, rows, _ in shares])
