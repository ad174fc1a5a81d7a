"""The control protocol: every message that a job master and its task executors exchange.

| The job master sends | It waits for                                                            |
| -------------------- | ----------------------------------------------------------------------- |
| `ReserveDevice`      | `DeviceReserved` from that executor                                     |
| `DeployTasks`        | `TasksDeployed` from every executor                                     |
| `StartTasks`         | `CommitReplayed` from every sink, and `TaskOpened` from every new task  |
| `InjectBarrier`      | `CheckpointAck` from every task, and in a rescale `TaskMigrated` too    |
| `CommitSink`         | `CommitAck` from that task                                              |
| `FinishCommit`       | `CommitAck` from that task                                              |
| `ResumeSink`         | `TaskMigrated` from that task                                           |
| `StopExecutor`       | `ExecutorStopped` from that executor                                    |

A read of state does not wait for the job master's turn. Its caller sends `ReadState`, and gets `StateRows` and then
`ReadFinished`. If the step has a partial phase, it may first send `FlushPartials` and wait for `PartialsFlushed`.

Messages can be pickled, and may hold Arrow data.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from streamgpu.checkpoints.model import BoltEntry, Provenance, SpoutState, TaskState
from streamgpu.checkpoints.reader import Checkpoint
from streamgpu.checkpoints.uploader import StateUploader
from streamgpu.core.errors import StreamError, TopologyError
from streamgpu.runtime.assignment import Assignment
from streamgpu.runtime.exchange.channel import Barrier, Credit, Envelope, Watermark
from streamgpu.runtime.metrics.counters import ExecutorStatus
from streamgpu.runtime.metrics.losses import DroppedRows

# From the job master.


@dataclass(frozen=True)
class StartAttempt:
    """The first message to an executor, with what all its tasks need to know."""

    job_id: str | None
    """None if there is no store."""
    restored: Checkpoint | None
    uploader: StateUploader | None
    remote: bool
    """Whether the job is spread over processes."""
    provenance: Provenance = field(default_factory=Provenance)


@dataclass(frozen=True)
class ReserveDevice:
    """An order to reserve memory on a GPU that tasks are to move to, while the rescale can still be called off."""

    device: str


@dataclass(frozen=True)
class DeployTasks:
    """An order to make the tasks and channels of the next epoch, reach the inputs and compile the kernels."""

    assignment: Assignment
    before: Assignment | None


@dataclass(frozen=True)
class StartTasks:
    """An order to start the new tasks, sent when every executor has deployed its own."""


@dataclass(frozen=True)
class Progress:
    """How far the attempt has got. It is sent at each change, and to each executor that joins."""

    recovered: bool = False
    """Whether the restored checkpoint is recorded as committed, so that sinks may discard the rest."""
    reading: bool = False
    """Whether spouts may read: every task is open, and the job is not paused."""


@dataclass(frozen=True)
class InjectBarrier:
    """An order to put a barrier in every spout's stream. With `drain`, the streams are ended first."""

    barrier: Barrier
    epoch: int
    drain: bool = False


@dataclass(frozen=True)
class CommitSink:
    """An order to a sink's task to commit what it prepared, sent when the checkpoint is in the store."""

    subtask: int
    checkpoint: int


@dataclass(frozen=True)
class FinishCommit:
    """An order to a sink's first task to call `after_commit`, sent when all the sink's tasks have committed."""

    subtask: int
    checkpoint: int
    prepared: Sequence[bytes]


@dataclass(frozen=True)
class ResumeSink:
    """An order to a task that a rescale has added to open its sink, sent when the old tasks have all closed it."""

    subtask: int
    checkpoint: int
    prepared: Sequence[bytes]
    """What each of the old tasks committed last."""


@dataclass(frozen=True)
class CheckpointCompleted:
    """Notice that the store has recorded a checkpoint as committed, so no restore will repeat its commit."""

    checkpoint: int
    notify_spouts: bool
    """False in a rescale, when partitions may be on their way to another worker. The next checkpoint covers them."""


@dataclass(frozen=True)
class RequestStatus:
    """A request for an `ExecutorStatus`."""


@dataclass(frozen=True)
class StopExecutor:
    """An order to wait for the tasks to end, close the inputs, and send a last status."""


@dataclass(frozen=True)
class ReadState:
    """A request for the current rows that one task has."""

    read: int
    subtask: int
    owners: tuple[int, ...]
    """The subtask that the caller takes to own each key group."""
    state: str | None
    """For a user's bolt: the name of a keyed state."""
    keys: pa.RecordBatch | None
    """Distinct keys, or None for all."""
    most_bytes: int
    """The task's share of the limit. If it has clearly more, it sends nothing."""
    after_queued: bool
    """Whether the task first takes the batches that are in its channels."""


@dataclass(frozen=True)
class CancelRead:
    """Notice that nobody waits for the answer to a `ReadState`."""

    read: int
    subtask: int


FLUSHING_SECONDS = 10.0


@dataclass(frozen=True)
class FlushPartials:
    """An order to flush the partial phase of an aggregate now, and after each batch for `FLUSHING_SECONDS`."""

    read: int
    subtask: int
    bolt: str


# To the job master.


@dataclass(frozen=True)
class ReadReply:
    """A message from a task to the caller of a read."""

    read: int
    subtask: int


@dataclass(frozen=True)
class StateRows(ReadReply):
    """A piece of the answer to `ReadState`."""

    rows: pa.Table


@dataclass(frozen=True)
class ReadFinished(ReadReply):
    """The end of the answer to `ReadState`: the rows' schema, or why they are not all there."""

    schema: pa.Schema | None = None
    has_moved: bool = False
    unsent_bytes: int = 0
    error: StreamError | None = None


@dataclass(frozen=True)
class PartialsFlushed(ReadReply):
    """The reply to `FlushPartials`. It goes by way of each worker of the aggregate, and so behind the flushed rows."""

    worker: str


@dataclass(frozen=True)
class ExecutorReply:
    """A message that the job master waits for from a particular executor."""

    worker: str


@dataclass(frozen=True)
class DeviceReserved(ExecutorReply):
    """The reply to `ReserveDevice`."""

    error: TopologyError | None = None
    """Why there was no room."""


class TasksDeployed(ExecutorReply):
    """The reply to `DeployTasks`."""


class ExecutorStopped(ExecutorReply):
    """The reply to `StopExecutor`."""


@dataclass(frozen=True)
class TaskReply:
    """A message that the job master waits for from a particular task."""

    subtask: int


class CommitReplayed(TaskReply):
    """A sink's notice that it has repeated the restored checkpoint's commit, or had none to repeat."""


class TaskOpened(TaskReply):
    """A task's notice that it is ready for rows."""


class TaskMigrated(TaskReply):
    """A task's notice that it has sent and received its state in a step of a rescale."""


@dataclass(frozen=True)
class CheckpointAck(TaskReply):
    """A task's notice that a barrier has passed it and its state is stored, with its part of the manifest."""

    checkpoint: int
    stage: str
    bolts: Mapping[str, BoltEntry] = field(default_factory=dict)
    prepared: bytes | None = None
    """What a sink's `prepare` returned."""
    spout: SpoutState | None = None
    """The partitions on this worker. The last of a spout's tasks there to pass the barrier sends them."""
    counts: Counter[str] = field(default_factory=Counter)
    """The task's row counts so far, which stand if the job restarts from this checkpoint."""
    upload_error: StreamError | None = None
    """Why the state could not be written to the barrier's own `uploader`. That fails a savepoint, and not the job."""


@dataclass(frozen=True)
class CommitAck(TaskReply):
    """The reply to `CommitSink` or `FinishCommit`."""

    checkpoint: int


@dataclass(frozen=True)
class SourceExhausted:
    """Notice that a spout has nothing more to read on one worker."""

    spout: str
    worker: str
    epoch: int
    ended: bool
    """Whether it has also sent its last watermark."""


@dataclass(frozen=True)
class ExecutorFailed:
    """Notice of an error in an executor or one of its tasks, which ends the attempt."""

    error: StreamError


@dataclass(frozen=True)
class MoveToHost:
    """A request to move a stage to the CPU, because its GPU is short of memory."""

    stage: str


# Between executors.


@dataclass(frozen=True)
class StateTransfer:
    """The state that one subtask sends to another at a rescale."""

    sender: int
    target: int
    watermark: Watermark
    state: TaskState | None


@dataclass(frozen=True)
class PositionTransfer:
    """The positions of a spout's partitions on one worker at a rescale, for each worker that reads it afterwards."""

    spout: str
    worker: str
    state: SpoutState


@dataclass(frozen=True)
class SourceProgress:
    """A report of how far a spout has got in event time on one worker, by which other workers align watermarks."""

    spout: str
    worker: str
    epoch: int
    behind_us: int
    """The time of its slowest partition that has a backlog."""
    watermark_us: int
    is_held_back: bool
    """Whether any of its partitions holds the watermark back."""
    latest_us: int
    chunks: int
    """How many it has read. While this grows, the spout is not silent."""


@dataclass(frozen=True)
class BoundaryReport:
    """Notice to `spout` of where another reader of its transaction log means to put the pending barrier."""

    spout: str
    sender: tuple[str, str]
    """A spout and its worker."""
    boundary: int
    is_reached: bool


Order = StartAttempt | ReserveDevice | DeployTasks | StartTasks | InjectBarrier | CheckpointCompleted | StopExecutor
"""The messages that an executor queues and carries out one at a time, since they may take long."""
ToSink = CommitSink | FinishCommit | ResumeSink
ForRead = ReadState | CancelRead | FlushPartials
ToPeer = Envelope | Credit | StateTransfer | PositionTransfer | SourceProgress | BoundaryReport | PartialsFlushed
ToExecutor = Order | Progress | ToSink | RequestStatus | ForRead | ToPeer
ToJobMaster = (
    ExecutorReply | TaskReply | ReadReply | ExecutorStatus | SourceExhausted | DroppedRows | MoveToHost | ExecutorFailed
)

Send = Callable[[str, ToExecutor], None]
"""Sends to the executor on the named worker. Any thread may call it, and it never waits.

Messages from one sender to one receiver arrive once and in order, or else the attempt fails. Senders bound what is in
flight, so a transport needs no limit of its own, and must not let the handling of one message delay the next.
"""
Tell = Callable[[ToJobMaster], None]
"""Sends to the job master, with the same guarantees as `Send`."""
