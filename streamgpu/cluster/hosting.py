"""Holds one shard, on a worker or in the client, and joins it to the rest of its attempt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from streamgpu.cluster.flight import Port
from streamgpu.cluster.post import Member, Post
from streamgpu.core.errors import StreamError
from streamgpu.devices.base import DeviceFaultError
from streamgpu.planner.graph import Graph
from streamgpu.runtime.fleet import COORDINATOR, WorkerLostError
from streamgpu.runtime.messages import Begin, Failed
from streamgpu.runtime.settings import Settings
from streamgpu.runtime.threaded import ThreadedShard

CLOSING_SECONDS = 20.0
"""A shard that takes longer than this to close is stuck, and costs its worker's life."""


@dataclass(frozen=True)
class Invitation:
    id: str
    job_id: str
    member: Member
    coordinator: Member
    settings: Settings
    silence_seconds: float
    token: str = field(repr=False)


@dataclass(frozen=True)
class Introduction:
    members: Sequence[Member]


@dataclass(frozen=True)
class Introduced:
    by: Member


@dataclass(frozen=True)
class Fault:
    """A stream between two members has failed."""

    between: tuple[Member, Member]
    error: StreamError


@dataclass(frozen=True)
class Note:
    """A line for the job's log."""

    level: int
    text: str


class Host:
    def __init__(
        self, invitation: Invitation, graph: Graph, port: Port | None, begun: Callable[[int | None], None] | None = None
    ) -> None:
        """`begun` is given the checkpoint that the attempt restores, before any task starts."""
        self._begun = begun
        self._me, self._coordinator = invitation.member, invitation.coordinator
        self.device_fault: str | None = None
        """Why this process must be replaced."""
        self.orphaned = False
        """Whether it has lost its coordinator, and so cancelled its shard."""
        self._post = Post(self._me, invitation.token, port, self._deliver, self._on_fault, invitation.silence_seconds)
        self._post.meet(self._coordinator)
        try:
            self._shard = ThreadedShard(graph, invitation.settings, self._me.name, self._send)
        except BaseException:
            self._post.close()
            raise
        self.closed = self._shard.closed
        self._post.keep_in_touch(self._coordinator)
        if self.orphaned:
            self._shard.cancel()

    def note(self, level: int, text: str) -> None:
        self._post.send(COORDINATOR, Note(level, text))

    def release(self, *, flush: bool = False, timeout_seconds: float = CLOSING_SECONDS) -> bool:
        """End the shard, and return whether it closed. With `flush`, also whether all that it sent has arrived."""
        self._shard.cancel()
        done = self.closed.wait(timeout_seconds) and (not flush or self._post.flush(timeout_seconds))
        self._post.close()
        self._post.join()
        return done

    def _deliver(self, message: object) -> None:
        if type(message) is Begin and self._begun is not None:
            self._begun(message.restored.header.number if message.restored else None)
        if type(message) is not Introduction:
            self._shard.deliver(message)
            return
        for member in message.members:
            self._post.meet(member)
        self._post.send(COORDINATOR, Introduced(self._me))

    def _send(self, to: str, message: object) -> None:
        if type(message) is Failed and (fault := _find(message.error, lambda e: isinstance(e, DeviceFaultError))):
            self.device_fault = str(fault)
            message = Failed(WorkerLostError(f'worker "{self._me.name}" is being replaced: {message.error}'))
        self._post.send(to, message)

    def _on_fault(self, member: Member, error: StreamError) -> None:
        if member != self._coordinator:
            self._post.send(COORDINATOR, Fault((self._me, member), error))
            return
        self.orphaned = True
        self._post.close()
        if hasattr(self, "_shard"):  # Otherwise it is still being made.
            self._shard.cancel()


def _find(error: BaseException | None, wanted: Callable[[BaseException], bool]) -> BaseException | None:
    while error is not None and not wanted(error):
        error = error.__cause__
    return error
