"""Spouts and sinks."""

from streamgpu.connectors.console import ConsoleSink
from streamgpu.connectors.files import FileSink, FileSpout
from streamgpu.connectors.kafka import KafkaSink, KafkaSpout
from streamgpu.connectors.memory import MemorySink, MemorySpout
from streamgpu.connectors.postgres import PostgresSink

__all__ = [
    "ConsoleSink",
    "FileSink",
    "FileSpout",
    "KafkaSink",
    "KafkaSpout",
    "MemorySink",
    "MemorySpout",
    "PostgresSink",
]
