"""What spouts and sinks tell the engine about themselves, and what the engine tells them about the job."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True, kw_only=True)
class SchedulingTraits:
    """Where and how the engine may run a spout or a sink. The defaults suit a connector written in plain Python."""

    in_client: Literal["no", "preferred", "required"] = "no"
    """Whether it runs in the user's own process when the job is on a cluster. A submitted job has no such process, so
    it refuses "required", and runs "preferred" on a worker."""
    splittable: bool = True
    """Whether a spout's partitions may be read on different workers. False if they share state in memory."""
    replayable: bool = False
    """Whether a spout can be reopened at its positions on another worker, even in a run that has no checkpoints."""
    sticky: bool = False
    """Whether moving a spout costs so much, such as repeated rows, that the scheduler must not choose to."""
    blocking: bool = True
    """Whether a sink may wait, or holds a handle that is tied to a thread. Such a sink gets a thread of its own."""
    holds_gil: bool = True
    """Whether a sink spends its time in Python code, and not in native calls that release the GIL."""
    autoscales: bool = True
    """Whether a `parallel` sink may get several tasks on a cluster, though the user has not asked for them."""


class InputOrigin(NamedTuple):
    """A piece of a spout's input, such as a file or a topic, described so that a later run can recognise it."""

    place: tuple[str, ...]
    """Where the input is, from the general to the particular. The first part is its kind, such as "file"."""
    head: Callable[[], bytes] = bytes
    """Reads the input's first bytes, which identify it after a move. It returns b"" if they cannot be read."""


@dataclass(frozen=True)
class RunStart:
    """Where a run begins, for a sink that must tell its own job's output from that of earlier runs."""

    origins: Callable[[], Sequence[InputOrigin]]
    """Lists the input of the spouts that feed the sink."""
    bounded: bool
    """Whether the job's input ends."""
    checkpoint: int | None
    """The number of the checkpoint that the job resumes from. None if the job starts from the beginning."""
    prepared: bytes | None
    """What `prepare` returned for that checkpoint under this task's number. None if the sink is new to the job."""
    moved: bool = False
    """Whether the job is already running, and the sink has only been moved or resized."""
    other_tasks: Mapping[int, bytes] = field(default_factory=dict)
    """What it returned under each other number. A task whose number is `ctx.tasks` or more no longer exists."""
    branch: str | None = None
    """Names this branch of the job's history. It is `ctx.job_id` until a `restore_from`, which starts a new branch."""
    ancestors: Mapping[str, int] = field(default_factory=dict)
    """The earlier branches, each with the checkpoint at which it was left. Its output after that is written again."""


class TopologyLink(NamedTuple):
    """One stream between a component and its neighbour in the topology."""

    component: str
    stream: str
    fields: Sequence[str]
    grouping: Mapping[str, Any]
    """As Storm writes it: {"type": "FIELDS", "fields": ["word"]}."""


@dataclass(frozen=True)
class TopologyContext:
    """A component's place in its running topology, like Storm's class of the same name."""

    topology: str
    name: str
    tasks: Mapping[str, range]
    """The ids of each component's tasks."""
    outputs: Mapping[str, Sequence[str]]
    """The fields of each stream that the component emits."""
    sources: Mapping[str, TopologyLink] = field(default_factory=dict)
    """The streams that the component reads, by the name that `Context.input` has for each."""
    targets: Sequence[TopologyLink] = ()
    """The readers of the component's streams."""
    checkpointed: bool = True
    """Whether the run stores positions and state."""
    buffer_bytes: int = sys.maxsize
    """How much a spout may read ahead of its polls in this process. It is a share of the memory limit."""
    written_whole: bool = False
    """Whether a sink writes whatever columns the spout has, so that one which the spout leaves out is lost."""
