"""What brokers answer, in our own terms, and which of their errors pass with time."""

from dataclasses import dataclass

import pyarrow as pa

OFFSET_OUT_OF_RANGE = 1
UNKNOWN_TOPIC = 3
MESSAGE_TOO_LARGE = 10
TOPIC_NOT_AUTHORISED = 29
DUPLICATE_SEQUENCE = 46

# Kept here since aiokafka does not know most of the codes above 72.
PASSING = {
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
}


class Passing(Exception):
    """A failure that is worth another try, after asking again who leads. Any other is a ConnectorError."""


class Absent(Passing):
    """No broker or no topic is there. As a job starts, that is more likely a mistake than a moment."""


@dataclass(slots=True)
class Fetched:
    """One partition's share of a fetch."""

    partition: int
    error: int
    end: int
    """The last stable offset."""
    aborted: list[tuple[int, int]]
    data: pa.Buffer | None
    """`size` bytes of record batches, then the padding. It is a buffer of its own, which pins no other's data."""
    size: int
