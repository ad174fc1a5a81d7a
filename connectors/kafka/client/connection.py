"""A connection to one broker, and the requests sent on it. Only this package uses aiokafka's internals.

aiokafka connects, shakes hands for TLS and SASL, agrees on versions, and encodes and decodes the small messages. After
the handshake we read the socket ourselves, and the two messages that carry records are framed by hand, so that
records are not copied. Import this module lazily, and use it on the I/O thread alone.
"""

import asyncio
import io
import logging
import os
import socket
import ssl
import struct
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

import pyarrow as pa
from aiokafka import errors
from aiokafka.protocol.admin import DescribeConfigsRequest
from aiokafka.protocol.commit import OffsetCommitRequest, OffsetFetchRequest
from aiokafka.protocol.coordination import FindCoordinatorRequest
from aiokafka.protocol.transaction import AddPartitionsToTxnRequest, EndTxnRequest, InitProducerIdRequest

from streamgpu.connectors.kafka.client import io_thread
from streamgpu.connectors.kafka.client.errors import (
    NOT_ATTEMPTED,
    RETRIABLE,
    UNKNOWN_SERVER_ERROR,
    UNKNOWN_TRANSACTION,
    BrokerAbsentError,
    RetriableError,
    UnsupportedRequestError,
    failure,
    fenced,
)
from streamgpu.connectors.kafka.client.fetch import FetchCall, FetchedPartition, SocketReceiver
from streamgpu.connectors.kafka.client.login import SignedInConnection
from streamgpu.connectors.kafka.client.position import LogPosition
from streamgpu.connectors.kafka.client.requests import (
    DescribeTopic,
    ListOffsets,
    OffsetForLeaderEpoch,
    Produce,
    ProduceAnswer,
    TopicMetadata,
    parse_metadata,
    parse_produce,
)
from streamgpu.connectors.kafka.settings import Address, ClientSettings, tls_context
from streamgpu.core.errors import ConnectorError
from streamgpu.core.masking import mask_values
from streamgpu.core.time import SECOND_US
from streamgpu.formats.kafka.index import MAX_OFFSET

_Reply = TypeVar("_Reply")

_CONNECT_SECONDS = 8
_MAX_REPLY_BYTES = 256 << 20
_TOPIC_RESOURCE = 2

_INT32 = struct.Struct(">i")
_TWO_INT32S = struct.Struct(">ii")

_LOGIN_ERRORS = errors.SaslAuthenticationFailed, errors.UnsupportedSaslMechanismError, errors.IllegalSaslStateError
_NETWORK_ERRORS = OSError, TimeoutError, errors.KafkaConnectionError, errors.CorrelationIdError
_VERSION_ERRORS = errors.IncompatibleBrokerVersion, NotImplementedError

# Its debug lines hold the SASL exchange, password included, and its errors repeat ours. Users' own clients still log.
logging.getLogger("aiokafka.conn").addFilter(lambda record: record.threadName != io_thread.NAME)


def _reason(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed with {error.reason}"
    if isinstance(error, socket.gaierror):
        return "its name does not resolve"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionResetError):
        return os.strerror(error.errno).lower()
    return "it closed the connection"


class BrokerConnection:
    """A connection to one broker, which carries one request at a time.

    It connects on first use, and again after a failure, which also renews a SASL session that has expired.
    """

    def __init__(self, address: Address, settings: ClientSettings) -> None:
        self.address = address
        self._settings = settings
        self._topic = settings.topic
        self._timeout_s = min(30.0, max(5.0, settings.retry_us / SECOND_US))
        self._connection: Any = None
        self._receiver: SocketReceiver | None = None
        self._has_answered = False
        self._quiet_until = 0.0

    @property
    def is_open(self) -> bool:
        return self._receiver is not None

    def close(self) -> None:
        if self._connection is not None and self._connection._writer is not None:
            # A polite close would wait to send what is buffered, to a broker that may have stalled.
            self._connection._writer.transport.abort()
            self._connection.close()
        self._connection = self._receiver = None

    async def metadata(self, create: bool) -> TopicMetadata:
        return parse_metadata(await self._ask(DescribeTopic(self._topic, create)))

    async def offsets(self, partitions: Sequence[int], time_ms: int) -> dict[int, LogPosition]:
        """Return the first committed offset at or after a time, or -1."""
        [(_, found)] = (await self._ask(ListOffsets(self._topic, partitions, time_ms))).topics
        positions = {}
        for number, code, _, offset, *epochs in found:
            if code:
                raise failure(code, f'list the offsets of partition {number} of topic "{self._topic}"')
            positions[number] = LogPosition(offset, next((epoch for epoch in epochs if epoch >= 0), None))
        return positions

    async def epoch_ends(self, partitions: Sequence[int], epoch: int) -> dict[int, int]:
        """A broker before Kafka 2.3 cannot say where an epoch ended, so there no log counts as cut short."""
        try:
            [(_, found)] = (await self._ask(OffsetForLeaderEpoch(self._topic, partitions, epoch))).topics
        except UnsupportedRequestError:
            return dict.fromkeys(partitions, MAX_OFFSET)
        for code, number, _, _ in found:
            if code:
                raise failure(code, f'give the leader epochs of partition {number} of topic "{self._topic}"')
        return {number: end for _, number, _, end in found}

    async def max_batch_bytes(self) -> int | None:
        """Return None if the broker will not say: many users may write to a topic and not read its settings."""
        try:
            reply = await self._ask(DescribeConfigsRequest([(_TOPIC_RESOURCE, self._topic, ["max.message.bytes"])]))
        except UnsupportedRequestError:
            return None
        [(code, _, _, _, entries)] = reply.resources
        if code in RETRIABLE and code != UNKNOWN_SERVER_ERROR:
            raise failure(code, "describe the topic")
        return next((int(value) for name, value, *_ in entries if name == "max.message.bytes"), None)

    async def coordinator(self, kind: int, key: str) -> Address:
        reply = await self._ask(FindCoordinatorRequest(key, kind))
        if reply.error_code:
            raise failure(reply.error_code, f'find the coordinator of "{key}"')
        return Address(reply.host, reply.port)

    async def commit_offsets(self, group: str, offsets: Mapping[int, int]) -> None:
        """Commit offsets without joining the group."""
        topics = [(self._topic, [(number, offset, "") for number, offset in offsets.items()])]
        generation, retention = OffsetCommitRequest.DEFAULT_GENERATION_ID, OffsetCommitRequest.DEFAULT_RETENTION_TIME
        reply = await self._ask(OffsetCommitRequest(group, generation, "", retention, topics))
        if codes := [code for _, partitions in reply.topics for _, code in partitions if code]:
            raise failure(codes[0], "commit offsets")

    async def committed_offsets(self, group: str, numbers: Sequence[int]) -> dict[int, int]:
        """Return the group's offsets for those of the partitions that have one."""
        reply = await self._ask(OffsetFetchRequest(group, [(self._topic, list(numbers))]))
        found = [each for _, partitions in reply.topics for each in partitions]
        if codes := [code for code in (getattr(reply, "error_code", 0), *(each[-1] for each in found)) if code]:
            raise failure(codes[0], f'read the offsets of group "{group}"')
        return {number: offset for number, offset, *_ in found if offset >= 0}

    async def new_producer(self, transactional_id: str | None = None, timeout_ms: int = 0) -> tuple[int, int]:
        """Return a producer id and epoch. Whoever held `transactional_id` is fenced, and its transaction aborted."""
        reply = await self._ask(InitProducerIdRequest(transactional_id, timeout_ms))
        if reply.error_code:
            raise failure(reply.error_code, f'start a producer for topic "{self._topic}"')
        return reply.producer_id, reply.producer_epoch

    async def add_to_transaction(self, name: str, producer_id: int, epoch: int, partitions: Sequence[int]) -> None:
        """Begin a transaction if none is open, and add partitions to it."""
        reply = await self._ask(AddPartitionsToTxnRequest(name, producer_id, epoch, [(self._topic, partitions)]))
        if codes := [code for _, answers in reply.errors for _, code in answers if code]:
            cause = min(codes, key=lambda code: code == NOT_ATTEMPTED)
            raise failure(cause, f'write to topic "{self._topic}" in a transaction')

    async def end_transaction(self, name: str, producer_id: int, epoch: int, commits: bool) -> None:
        code = (await self._ask(EndTxnRequest(name, producer_id, epoch, commits))).error_code
        if code:
            what = f'{"commit" if commits else "abort"} transaction "{name}"'
            raise (fenced if code == UNKNOWN_TRANSACTION else failure)(code, what)

    async def fetch(self, request: FetchCall) -> list[FetchedPartition]:
        throttle_ms, code, found = await self._exchange(request, lambda reader, _, end: request.read_reply(reader, end))
        self._throttle(throttle_ms)
        if code:
            raise failure(code, f'fetch from topic "{self._topic}"')
        return found

    async def produce(self, batches: Mapping[int, pa.Buffer], transactional_id: str) -> dict[int, ProduceAnswer]:
        """Send a batch to each partition, and wait for every replica."""
        name = self._topic.encode()
        topics: list[Any] = [struct.pack(f">ih{len(name)}si", 1, len(name), name, len(batches))]
        for number, batch in batches.items():
            topics += [_TWO_INT32S.pack(number, batch.size), memoryview(batch).cast("B")]
        # The broker gives up on its replicas a little before we give up on it, and so can say why.
        request = Produce(transactional_id or None, int(self._timeout_s * 800))
        return parse_produce(await self._exchange(request, self._decode, topics))

    async def _ask(self, request: Any) -> Any:
        return await self._exchange(request, self._decode)

    async def _decode(self, receiver: SocketReceiver, request: Any, end: int) -> Any:
        reply = request.RESPONSE_TYPE.decode(io.BytesIO(await receiver.read(end - receiver.position)))
        self._throttle(getattr(reply, "throttle_time_ms", 0))
        return reply

    def _throttle(self, throttle_ms: int) -> None:
        """A broker over its quota answers at once, and then ignores the connection for this long."""
        self._quiet_until = time.monotonic() + throttle_ms / 1000

    async def _exchange(
        self, request: Any, read: Callable[[SocketReceiver, Any, int], Awaitable[_Reply]], topics: Sequence[Any] = ()
    ) -> _Reply:
        """`topics`, if given, replace the empty array that ends the request."""
        if (quiet_s := self._quiet_until - time.monotonic()) > 0:
            await asyncio.sleep(quiet_s)
        try:
            if self._receiver is None or self._receiver.closed:
                self._receiver = await self._connect()
            async with asyncio.timeout(self._timeout_s):
                receiver, request = self._receiver, self._in_common_version(request)
                correlation = self._send(request, topics)
                size, echoed = await receiver.unpack(_TWO_INT32S)
                if echoed != correlation or not _INT32.size <= size <= _MAX_REPLY_BYTES:
                    raise errors.CorrelationIdError
                end = receiver.position - _INT32.size + size
                reply = await read(receiver, request, end)
                if receiver.position != end:
                    raise errors.CorrelationIdError
            self._has_answered = True
            return reply
        except BaseException as error:
            if not isinstance(error, UnsupportedRequestError):  # For which nothing was sent.
                self.close()
            if not isinstance(error, Exception) or isinstance(error, RetriableError | ConnectorError):
                raise
            explained = self._explain(error)
        # Outside the handler, so that the error does not carry the original and the credentials in its frames.
        raise explained

    def _in_common_version(self, request: Any) -> Any:
        try:
            return request.prepare(self._connection._versions)
        except _VERSION_ERRORS:
            name = type(request).__name__.removesuffix("Request").removesuffix("Call")
            raise UnsupportedRequestError(
                f"Kafka at {self.address} has no version of the {name} request in common with us."
            ) from None

    async def _connect(self) -> SocketReceiver:
        self.close()
        options = dict(self._settings.connection)
        if "SSL" in options.get("security_protocol", ""):
            options["ssl_context"] = tls_context(options.get("ssl_context"))
        connection = self._connection = SignedInConnection(*self.address, **options)
        async with asyncio.timeout(_CONNECT_SECONDS):
            await connection.connect()
        if not connection.connected():
            raise ConnectionResetError
        connection._read_task.cancel()
        return SocketReceiver(connection._writer.transport)

    def _send(self, request: Any, topics: Sequence[Any]) -> int:
        correlation: int = self._connection._next_correlation_id()
        head = request.build_request_header(correlation, self._settings.connection["client_id"]).encode()
        body = request.encode()
        parts = [head, body[: -_INT32.size] if topics else body, *topics]
        transport = self._connection._writer.transport
        if transport.is_closing():
            raise ConnectionResetError
        transport.writelines([_INT32.pack(sum(map(len, parts))), *parts])
        return correlation

    def _explain(self, error: Exception) -> Exception:
        where, options = f"Kafka at {self.address}", self._settings.connection
        if isinstance(error, errors.SaslAuthenticationFailed):
            what = "token" if options["sasl_mechanism"] == "OAUTHBEARER" else "user name and password"
            return ConnectorError(f"{where} refused the credentials for {options['sasl_mechanism']}. Check the {what}.")
        if isinstance(error, _LOGIN_ERRORS):
            return ConnectorError(
                f"{where} does not take SASL {options['sasl_mechanism']}. Check security_protocol= and sasl_mechanism=."
            )
        if isinstance(error, ssl.SSLCertVerificationError):
            return ConnectorError(
                f"{where} has a certificate that cannot be verified: {error.verify_message.rstrip('.')}. "
                "Give an ssl_context= that trusts its authority."
            )
        if isinstance(error, _VERSION_ERRORS):
            return ConnectorError(f"{where} has no version of the protocol in common with us.")
        if not isinstance(error, _NETWORK_ERRORS):
            text = mask_values(str(error), [options.get("sasl_plain_password")])
            return ConnectorError(f"The connection to {where} failed with {type(error).__name__}: {text}")
        reason = _reason(error)
        if not self._has_answered and isinstance(error, ConnectionResetError | ssl.SSLError | errors.KafkaError):
            reason += f' (is security_protocol="{options.get("security_protocol", "PLAINTEXT")}" right for this port?)'
        kind = RetriableError if isinstance(error, TimeoutError) else BrokerAbsentError
        return kind(f"the broker at {self.address} cannot be reached: {reason}")
