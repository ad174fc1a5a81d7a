"""Puts the rows of each checkpoint into one Kafka transaction.

Each task of a sink has three transactional ids and uses them in turn. A run claims them all as it starts, which raises
their epochs: that aborts what earlier runs left open, and makes the broker refuse those runs from then on. They are not
claimed again for each transaction, since a claim also aborts the transaction of a later run, and so would let an
earlier one that is still alive do harm.

A commit names only an id and an epoch, so repeating it would commit whatever that id has open. But an id is used
again only after the two transactions that followed it were prepared, and so the first of them committed, and no
restore goes back past a commit.

A coordinator answers a commit first, and writes its marker to each partition afterwards. Kafka 4.4 takes a partition
that has no leader just then for a deleted one, and writes it none. Those rows stay open, and the id's next abort would
discard them. So a commit is done only when it has ended with no change of leader. Otherwise an empty transaction on the
same partitions is committed too, and its markers close the rows.

An abort's marker can be left out in the same way, even while the job is down, and the id's next commit would then
publish rows that are also written again. So a run aborts an empty transaction on every partition before it uses an id.
"""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import asdict, dataclass, field

from streamgpu.connectors.kafka.client import io_thread
from streamgpu.connectors.kafka.client.cluster import START_SECONDS, TRANSACTION, BrokerCoordinator
from streamgpu.connectors.kafka.client.connection import BrokerConnection
from streamgpu.connectors.kafka.client.errors import UNKNOWN_TRANSACTION, ProducerFencedError, RetriableError, failure
from streamgpu.connectors.kafka.outgoing import EncodedRows
from streamgpu.connectors.kafka.producer import Producer, ProducerIdentity
from streamgpu.core.bolt import Context
from streamgpu.core.errors import ConnectorError
from streamgpu.core.time import MILLISECOND_US, SECOND_US, format_duration

_VERSION = 1

_IDS = 3
# Fractions of the timeout. Until a transaction is in a checkpoint, giving it up loses nothing.
_OLD, _TOO_OLD = 0.5, 0.9
_TIDY_SECONDS = 5
_log = logging.getLogger("streamgpu")


@dataclass(frozen=True)
class PreparedTransaction:
    """What a checkpoint keeps of a transaction: enough to commit it, or to say what was lost. It holds no secret."""

    checkpoint: int
    transactional_id: str
    producer_id: int
    epoch: int
    timeout: str
    topic: str
    rows: int
    offsets: list[list[int]]
    """A partition, and its first and last offset, for each that was written."""

    def encode(self) -> bytes:
        return json.dumps({"kafka": _VERSION, **asdict(self)}, separators=(",", ":")).encode()

    @staticmethod
    def decode(data: bytes) -> "PreparedTransaction":
        try:
            fields = json.loads(data)
            if fields.pop("kafka") == _VERSION:
                return PreparedTransaction(**fields)
        except (ValueError, TypeError, KeyError, AttributeError):
            pass  # It is reported below.
        raise ConnectorError(
            "The checkpoint has output to commit that this KafkaSink cannot read. Run once more with the sink and "
            "the version of streamgpu that wrote it."
        )

    def loss(self, code: int) -> str:
        """Say what it means that the commit was answered with `code`."""
        rows = f'{self.rows:,} row{"" if self.rows == 1 else "s"} for topic "{self.topic}"'
        which = f'transaction "{self.transactional_id}" of checkpoint {self.checkpoint}'
        if code == UNKNOWN_TRANSACTION:
            what = (
                f"Kafka does not know {which}, so its {rows} may be lost. Either servers= names another cluster, or "
                "the job was down for longer than the broker's transactional.id.expiration.ms."
            )
        else:
            what = (
                f"Kafka has aborted {which}, so its {rows} are lost, unless another run of this job has taken over "
                f"and committed them. A transaction expires {self.timeout} after its first row (transaction_timeout=)."
            )
        places = ", ".join(f"{first} to {last} of partition {number}" for number, first, last in self.offsets)
        return f"{what} A reader with isolation.level=read_uncommitted finds them at offsets {places}."


@dataclass
class _OpenTransaction:
    """The transaction that a sink is writing to."""

    identity: ProducerIdentity
    began_at: float
    partitions: set[int] = field(default_factory=set)
    rows: int = 0


class TransactionManager:
    """The owner of one task's transactional ids and of their transactions. It is for that task's thread."""

    def __init__(self, producer: Producer, ctx: Context, timeout_us: int, prefix: str) -> None:
        self._producer = producer
        self._settings = producer.cluster.settings
        self._timeout_us = timeout_us
        self._names = [f"{prefix}{ctx.job_id}-{ctx.name}-{_IDS * ctx.task + number}" for number in range(_IDS)]
        self._coordinators: dict[str, BrokerCoordinator] = {}
        self._identities: list[ProducerIdentity] = []
        """The next to be used comes first."""
        self._open: _OpenTransaction | None = None
        self._owed: PreparedTransaction | None = None
        self._epochs: dict[int, int] = {}
        """The leader epochs as last seen, of the partitions that had leaders. Empty until the ids are claimed."""
        self._replayed: PreparedTransaction | None = None
        self._discarded: PreparedTransaction | None = None
        self._warned = False
        io_thread.post(producer.cluster.connections.hold, self)

    def write(self, encoded: EncodedRows) -> None:
        if not self._identities:
            self.abort()
        runs = self._producer.partition(encoded)
        if self._open is None:
            self._open = _OpenTransaction(self._identities[0], time.monotonic())
            self._producer.identity = self._open.identity
        if new := runs.keys() - self._open.partitions:
            self._open.partitions |= new
            io_thread.run(self._add(self._open.identity, new))
        self._open.rows += encoded.messages.count
        self._producer.send(encoded, runs)

    def check_age(self) -> None:
        if self._open is None:
            return
        share = (time.monotonic() - self._open.began_at) * SECOND_US / self._timeout_us
        if share < _OLD or (share < _TOO_OLD and self._warned):
            return
        what = f'A transaction on Kafka topic "{self._settings.topic}" has waited for a checkpoint for'
        timeout = f"transaction_timeout={format_duration(self._timeout_us)!r}"
        advice = "Raise that, or lower checkpoint_interval."
        if share >= _TOO_OLD:
            raise ConnectorError(f"{what} nearly all of {timeout}. The next run writes its rows again. {advice}")
        self._warned = True
        _log.warning("%s half of %s, and a crash must be made good within the rest. %s", what, timeout, advice)

    def prepare(self, checkpoint: int) -> bytes:
        if (current := self._open) is None:
            return b""
        offsets, identity = self._producer.flush(), current.identity
        # Naming a partition again changes nothing, and fails if the transaction is gone.
        io_thread.run(self._add(identity, [min(current.partitions)]))
        self.check_age()
        self._owed = PreparedTransaction(
            checkpoint,
            identity.transactional_id,
            identity.producer_id,
            identity.epoch,
            format_duration(self._timeout_us),
            self._settings.topic,
            current.rows,
            [[number, *offsets[number]] for number in sorted(offsets)],
        )
        self._open = None
        self._identities.append(self._identities.pop(0))
        return self._owed.encode()

    def commit(self, prepared: PreparedTransaction) -> None:
        """Raise ProducerFencedError if it cannot be committed any more."""
        if self._is_repeat(prepared):
            return
        self._owed = prepared
        try:
            io_thread.run(self._commit(prepared))
        except ProducerFencedError:
            self._owed = None
            raise
        self._owed = None
        if not self._identities:
            self._replayed = prepared

    def abort(self) -> None:
        """The first call claims the ids. A later one ends this run's writing, and touches no other run's."""
        if not self._identities:
            # The cluster makes its log of transactions on first use, which may outlast a short retry_for.
            retry_us = max(self._settings.retry_us, START_SECONDS * SECOND_US)
            self._identities = [io_thread.run(self._claim(name, retry_us)) for name in self._names]
            self._epochs = io_thread.run(self._leader_epochs(self._names[0], ()))
            for identity in self._identities:
                if identity.epoch:  # Or the id is new, and has written nothing.
                    io_thread.run(self._mark_aborted(identity))
        elif self._open is not None or self._owed is not None:
            io_thread.run(self._producer.close())
            io_thread.run(self._tidy(abort_owed=True))

    def close(self) -> None:
        """Call it once the producer has stopped."""
        io_thread.run(self._tidy(abort_owed=False))
        if (owed := self._owed) is not None:
            message = (
                'Checkpoint %d leaves a transaction open on Kafka topic "%s". The next run settles it, and must start '
                "within %s of its first row, or %d rows may be lost. Readers wait until then."
            )
            _log.warning(message, owed.checkpoint, owed.topic, owed.timeout, owed.rows)

    def _is_repeat(self, prepared: PreparedTransaction) -> bool:
        """The broker is not asked again, since the id may have been claimed or used since."""
        who = prepared.producer_id, prepared.epoch
        ours = any(who == (identity.producer_id, identity.epoch) for identity in self._identities)
        return prepared == self._replayed or (ours and prepared not in (self._owed, self._discarded))

    async def _tidy(self, abort_owed: bool) -> None:
        """A run may be ending because the broker is away, so this is brief, and must not hide the run's own error."""
        doomed = [] if self._open is None else [(self._open.identity, min(self._open.partitions))]
        if abort_owed and self._owed is not None:
            doomed.append((self._identities[-1], min((number for number, _, _ in self._owed.offsets), default=0)))
            self._owed, self._discarded = None, self._owed
        self._open = None
        try:
            async with asyncio.timeout(_TIDY_SECONDS):
                for identity, partition in doomed:
                    await self._abort(identity, partition)
        except ProducerFencedError:
            pass  # It has expired, or a later run has taken over and settled it.
        except (TimeoutError, ConnectorError) as error:
            message = (
                'A transaction on Kafka topic "%s" could not be aborted, so readers may wait for the next run or '
                "for it to expire: %s"
            )
            _log.warning(message, self._settings.topic, str(error) or "no answer came.")
        finally:
            self._producer.cluster.connections.release(self)

    async def _abort(self, identity: ProducerIdentity, partition: int) -> None:
        """A claim, unlike a plain abort, also shuts out a batch that is still on its way to the broker."""
        try:
            await self._add(identity, [partition])
        except ProducerFencedError:
            return  # The id is no longer ours to claim.
        await self._claim(identity.transactional_id, self._settings.retry_us)

    async def _claim(self, name: str, retry_us: int) -> ProducerIdentity:
        timeout_ms = self._timeout_us // MILLISECOND_US
        claimed = await self._coordinator(name).ask(
            lambda connection: connection.new_producer(name, timeout_ms), retry_us
        )
        return ProducerIdentity(*claimed, name)

    async def _add(self, identity: ProducerIdentity, partitions: Collection[int]) -> None:
        who = identity.transactional_id, identity.producer_id, identity.epoch
        await self._ask(who[0], lambda connection: connection.add_to_transaction(*who, sorted(partitions)))

    async def _commit(self, prepared: PreparedTransaction) -> None:
        """Return once every partition has its marker. What an earlier run prepared always gets a second one."""
        who = ProducerIdentity(prepared.producer_id, prepared.epoch, prepared.transactional_id)
        written = [number for number, _, _ in prepared.offsets if prepared.topic == self._settings.topic]
        epochs = await self._end(who, written, commits=True)
        self._epochs = epochs if self._identities else {}

    async def _mark_aborted(self, identity: ProducerIdentity) -> None:
        every = list(self._producer.cluster.leaders)
        await self._add(identity, every)
        self._epochs = await self._end(identity, every, commits=False)

    async def _end(self, identity: ProducerIdentity, partitions: Collection[int], *, commits: bool) -> dict[int, int]:
        """End a transaction, and then empty ones, until no leader has changed meanwhile. Return the leader epochs."""
        who, before = (identity.transactional_id, identity.producer_id, identity.epoch), self._epochs
        while True:
            for _ in range(2):  # A repeat is answered only once the markers are out.
                await self._ask(who[0], lambda connection: connection.end_transaction(*who, commits))
            after = await self._leader_epochs(who[0], partitions)
            if not (in_doubt := [number for number in partitions if before.get(number) != after.get(number)]):
                return after
            await self._add(identity, in_doubt)
            before = after

    async def _leader_epochs(self, name: str, awaited: Collection[int]) -> dict[int, int]:
        """Return the leader epochs as a coordinator sees them, once the partitions that are `awaited` have leaders."""

        async def ask(connection: BrokerConnection) -> dict[int, int]:
            found = await connection.metadata(create=False)
            if found.error:
                raise failure(found.error, f'describe topic "{self._settings.topic}"')
            leaderless = {number for number, leader in found.leaders.items() if leader is None}
            if missing := leaderless.intersection(awaited):
                raise RetriableError(f"partition {min(missing)} has no leader to mark the transaction's end")
            return {number: epoch for number, epoch in found.epochs.items() if number not in leaderless}

        return await self._coordinator(name).ask(ask, self._settings.retry_us)

    async def _ask(self, name: str, request: Callable[[BrokerConnection], Awaitable[None]]) -> None:
        await self._coordinator(name).ask(request, self._settings.retry_us)

    def _coordinator(self, name: str) -> BrokerCoordinator:
        if name not in self._coordinators:
            self._coordinators[name] = BrokerCoordinator(self._producer.cluster, TRANSACTION, name)
        return self._coordinators[name]
