"""A partition's position: the next offset to read, with the topic that it is an offset in."""

from streamgpu.core.errors import ConnectorError
from streamgpu.core.spout import Position
from streamgpu.formats.kafka.index import MAX_OFFSET

AFRESH = "start afresh with a new checkpoint folder"


def make_position(topic: str, topic_id: str | None, offset: int) -> Position:
    return {"topic": topic, "topic_id": topic_id, "offset": offset}


def offset_of(position: Position, topic: str, topic_id: str | None) -> int:
    """Refuse a position in any other topic. Brokers before Kafka 2.8 give no id, so there only the name is checked."""
    offset = position.get("offset") if isinstance(position, dict) and "topic" in position else None
    if type(offset) is not int or not 0 <= offset < MAX_OFFSET:
        raise ConnectorError(
            f"{position!r} is not a position in a Kafka topic. If this spout was of another kind, {AFRESH}."
        )
    if position["topic"] != topic:
        raise ConnectorError(
            f'The checkpoint has offsets in Kafka topic "{position["topic"]}", which mean nothing in "{topic}". '
            f"Read the first, or {AFRESH}."
        )
    if topic_id is not None and position.get("topic_id") not in (None, topic_id):
        raise ConnectorError(
            f'Kafka topic "{topic}" has the id {topic_id}, and had {position["topic_id"]} at the checkpoint. It was '
            f"deleted and made again, or is on another cluster, so the offsets mean nothing. "
            f"Check servers=, or {AFRESH}."
        )
    return offset
