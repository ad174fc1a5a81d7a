"""Kafka's error codes, and the exceptions that they become: retriable or fatal."""

from aiokafka.errors import kafka_errors

from streamgpu.core.errors import ConnectorError, TransientError

UNKNOWN_SERVER_ERROR = -1
OFFSET_OUT_OF_RANGE = 1
UNKNOWN_TOPIC = 3
DUPLICATE_SEQUENCE = 46
UNKNOWN_TRANSACTION = 49
CONCURRENT_TRANSACTIONS = 51
NOT_ATTEMPTED = 55
UNKNOWN_PRODUCER = 59

TOO_LARGE = 10, 18
"""MESSAGE_TOO_LARGE and RECORD_LIST_TOO_LARGE: over the topic's max.message.bytes, or its segment.bytes."""
INVALID_RECORDS = {32: "INVALID_TIMESTAMP", 87: "INVALID_RECORD"}

FENCED = 47, 48, 90, 120
"""INVALID_PRODUCER_EPOCH, INVALID_TXN_STATE, PRODUCER_FENCED and TRANSACTION_ABORTABLE."""

REFUSALS = {
    25: "the group has members of its own",
    29: "this user is not authorised for the topic",
    30: "this user is not authorised for the group",
    50: "transaction_timeout= is above the broker's transaction.max.timeout.ms",
    53: "this user is not authorised for the sink's transactional ids. Allow those that start with its "
    'transactional_id_prefix=, "streamgpu-" by default, or set guarantee="at_least_once"',
}

# Kept here since aiokafka does not know most of the codes above 72.
RETRIABLE = {
    UNKNOWN_SERVER_ERROR: "UNKNOWN_SERVER_ERROR",
    3: "UNKNOWN_TOPIC_OR_PARTITION",
    5: "LEADER_NOT_AVAILABLE",
    6: "NOT_LEADER_OR_FOLLOWER",
    7: "REQUEST_TIMED_OUT",
    8: "BROKER_NOT_AVAILABLE",
    9: "REPLICA_NOT_AVAILABLE",
    13: "NETWORK_EXCEPTION",
    14: "COORDINATOR_LOAD_IN_PROGRESS",
    15: "COORDINATOR_NOT_AVAILABLE",
    16: "NOT_COORDINATOR",
    19: "NOT_ENOUGH_REPLICAS",
    20: "NOT_ENOUGH_REPLICAS_AFTER_APPEND",
    56: "KAFKA_STORAGE_ERROR",
    72: "LISTENER_NOT_FOUND",
    74: "FENCED_LEADER_EPOCH",
    75: "UNKNOWN_LEADER_EPOCH",
    78: "OFFSET_NOT_AVAILABLE",
    89: "THROTTLING_QUOTA_EXCEEDED",
    100: "UNKNOWN_TOPIC_ID",
    103: "INCONSISTENT_TOPIC_ID",
}


class RetriableError(Exception):
    """A transient fault: ask again who leads, and retry. Any other fault is a ConnectorError."""


class BrokerAbsentError(RetriableError):
    """A fault in which no broker or no topic is there. As a job starts, that is probably the user's mistake."""


class UnknownTopicError(RetriableError):
    """A broker's answer that it does not know the topic. The broker may only be behind the others."""


class CoordinatorBusyError(RetriableError):
    """A coordinator's answer that it is still ending a transaction, which takes a few milliseconds."""


class UnsupportedRequestError(ConnectorError):
    """A broker has no version of a request in common with us."""


class ProducerFencedError(ConnectorError):
    """A broker's answer that this producer no longer owns its transaction."""

    code: int


def failure(code: int, what: str) -> Exception:
    """Make the exception for a broker's error code. `what` completes "Kafka refused to"."""
    if code in RETRIABLE:
        return (UnknownTopicError if code == UNKNOWN_TOPIC else RetriableError)(
            f"the broker answered {RETRIABLE[code]}"
        )
    if code == CONCURRENT_TRANSACTIONS:
        return CoordinatorBusyError("the broker answered CONCURRENT_TRANSACTIONS")
    if code in REFUSALS:
        return ConnectorError(f"Kafka refused to {what}: {REFUSALS[code]}.")
    if code in FENCED:
        return fenced(code, what)
    if code in (UNKNOWN_PRODUCER, UNKNOWN_TRANSACTION):
        return TransientError(f"Kafka refused to {what}: it has forgotten this producer, as it does one that is idle.")
    known = kafka_errors.get(code)
    return ConnectorError(f"Kafka refused to {what}: error {code}{f', {known.message}' if known else ''}.")


def fenced(code: int, what: str) -> ProducerFencedError:
    error = ProducerFencedError(
        f"Kafka refused to {what}: another run of this job has taken over, or the transaction outlasted "
        "transaction_timeout=. Its rows are in no checkpoint, so the next run writes them again."
    )
    error.code = code
    return error
