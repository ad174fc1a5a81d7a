"""A partition's position: the next offset to read, with the topic and the leader epoch that it is an offset in."""

from typing import NamedTuple

from streamgpu.core.errors import DROP_SPOUT, ConnectorError
from streamgpu.core.spout import Position
from streamgpu.formats.kafka.index import MAX_OFFSET


class LogPosition(NamedTuple):
    """An offset, and a leader epoch by whose end the log had reached that offset. Together they show a truncation."""

    offset: int
    epoch: int | None = None


def parse_position(position: Position, topic: str, topic_id: str | None) -> LogPosition:
    """Refuse a position in any other topic. Brokers before Kafka 2.8 give no id, so there only the name is checked."""
    offset = position.get("offset") if isinstance(position, dict) and "topic" in position else None
    if type(offset) is not int or not 0 <= offset < MAX_OFFSET:
        raise ConnectorError(
            f"{position!r} is not a position in a Kafka topic. If this spout was of another kind, {DROP_SPOUT}."
        )
    if position["topic"] != topic:
        raise ConnectorError(
            f'The checkpoint has offsets in Kafka topic "{position["topic"]}", which mean nothing in "{topic}". '
            f"Read the first, or {DROP_SPOUT}."
        )
    if topic_id is not None and position.get("topic_id") not in (None, topic_id):
        raise ConnectorError(
            f'Kafka topic "{topic}" has the id {topic_id}, and had {position["topic_id"]} at the checkpoint. It was '
            f"deleted and made again, or is on another cluster, so the offsets mean nothing. "
            f"Check servers=, or {DROP_SPOUT}."
        )
    return LogPosition(offset, position.get("leader_epoch"))


class LostOffsetsError(ConnectorError):
    """The error for a position that a partition's log no longer has."""

    def __init__(self, loss: str, way_on: str = "") -> None:
        super().__init__(f'{loss} To {way_on}, give the spout if_lost="skip". All state is kept.' if way_on else loss)
        self.loss = loss


def out_of_range(topic: str, partition: int, offset: int, start: int, end: int) -> LostOffsetsError:
    where = f'Offset {offset} is out of range in partition {partition} of Kafka topic "{topic}"'
    if offset < start:
        loss = f"{where}, which now starts at {start}: {start - offset} records were deleted unread."
        return LostOffsetsError(loss, "go on without them")
    loss = f"{where}, which ends at {end}. The topic was truncated, or deleted and made again."
    return LostOffsetsError(loss, "read on from where it was cut")


def check_not_truncated(topic: str, partition: int, at: LogPosition, epoch_end: int) -> None:
    """`epoch_end` is where the broker says that the epoch of `at` ended, or -1 if it knows no such epoch."""
    if epoch_end < at.offset:
        what = f"was truncated to offset {epoch_end}" if epoch_end >= 0 else "was replaced by another log"
        raise LostOffsetsError(
            f'Partition {partition} of Kafka topic "{topic}" {what} after it had been read up to offset {at.offset} '
            f"(leader epoch {at.epoch}). Its broker has lost records, as in a power cut or an unclean leader election, "
            "and others may have taken their offsets.",
            "read on from where it was cut",
        )
