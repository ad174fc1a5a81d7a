"""What a checkpoint keeps of a transaction: enough to commit it, or to say what went missing. It holds no secret."""

import json
from dataclasses import asdict, dataclass

from streamgpu.connectors.kafka.replies import UNKNOWN_TRANSACTION
from streamgpu.core.errors import ConnectorError

_VERSION = 1


@dataclass(frozen=True)
class Prepared:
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
    def decode(data: bytes) -> "Prepared":
        try:
            fields = json.loads(data)
            if fields.pop("kafka") == _VERSION:
                return Prepared(**fields)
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
