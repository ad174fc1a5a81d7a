"""Flink's connectors, by the names that the option 'connector' takes."""

from streamgpu.scripts.connectors.base import TableConnector
from streamgpu.scripts.connectors.files import FileConnector
from streamgpu.scripts.connectors.kafka import KafkaConnector, UpsertKafkaConnector
from streamgpu.scripts.connectors.postgres import JdbcConnector, PostgresCdcConnector
from streamgpu.scripts.connectors.simple import BlackholeConnector, PrintConnector

CONNECTORS: dict[str, type[TableConnector]] = {
    "kafka": KafkaConnector,
    "upsert-kafka": UpsertKafkaConnector,
    "filesystem": FileConnector,
    "jdbc": JdbcConnector,
    "postgres-cdc": PostgresCdcConnector,
    "print": PrintConnector,
    "blackhole": BlackholeConnector,
}
