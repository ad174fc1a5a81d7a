"""Copies a spout's offsets to a consumer group, for tools that show lag."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from streamgpu.connectors.kafka.client.cluster import GROUP, BrokerCoordinator, KafkaCluster
from streamgpu.core.errors import ConnectorError, TransientError
from streamgpu.core.time import SECOND_US

# A checkpoint waits for the answer, since the process may end next. After a failure it hardly waits.
_WAIT_SECONDS, _FAILING_WAIT_SECONDS = 3.0, 0.05
_COMMIT_RETRY_US = 5 * SECOND_US
_FOLLOW_SECONDS = 1.0
_RENEW_ROUNDS = 60  # The broker forgets the offsets of a group with no members some time after their last commit.
_log = logging.getLogger("streamgpu")


class OffsetCommitter:
    """The sender of a spout's offsets to one consumer group. Its coroutines run on the I/O thread.

    A failure never stops the job. It is a warning, once until a commit has succeeded again.
    """

    def __init__(self, cluster: KafkaCluster, name: str) -> None:
        self._name = name
        self._cluster = cluster
        self._coordinator = BrokerCoordinator(cluster, GROUP, name)
        self._unsent: dict[int, int] = {}
        self._sending: asyncio.Task[None] | None = None
        self._failing = False

    async def commit(self, offsets: Mapping[int, int]) -> None:
        self._unsent |= offsets
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._send())
        sending = self._sending
        await asyncio.wait([sending], timeout=_FAILING_WAIT_SECONDS if self._failing else _WAIT_SECONDS)
        if sending.done():
            sending.result()
        else:
            self._warn(f"{self._coordinator.reason}.")

    async def follow(self, offsets: Callable[[], Mapping[int, int]]) -> None:
        """Commit where the readers stand, for ever. It is for a run that has no checkpoints to commit after."""
        while True:
            shown: Mapping[int, int] = {}
            for _ in range(_RENEW_ROUNDS):
                await asyncio.sleep(_FOLLOW_SECONDS)
                if (current := offsets()) != shown or self._failing:
                    await self.commit(shown := current)

    async def _send(self) -> None:
        try:
            while self._unsent:
                offsets, self._unsent = self._unsent, {}
                await self._send_one(offsets)
        finally:
            self._cluster.connections.release(self)

    async def _send_one(self, offsets: Mapping[int, int]) -> None:
        try:
            await self._coordinator.ask(
                lambda connection: connection.commit_offsets(self._name, offsets), _COMMIT_RETRY_US, quiet=True
            )
            self._failing = False
        except TransientError:
            self._warn(f"{self._coordinator.reason}.")
        except ConnectorError as error:
            self._warn(f"{error} Set group= to another name, or to False.")

    def _warn(self, reason: str) -> None:
        if not self._failing:
            message = 'Group "%s" does not show how far Kafka topic "%s" has been read, which does the job no harm: %s'
            _log.warning(message, self._name, self._cluster.settings.topic, reason)
        self._failing = True
