"""Spouts and sinks."""

from streamgpu.connectors.arrow import ArrowSpout
from streamgpu.connectors.console import ConsoleSink
from streamgpu.connectors.files import FileSink, FileSpout
from streamgpu.connectors.kafka import KafkaSink, KafkaSpout, SchemaRegistry
from streamgpu.connectors.memory import MemorySink, MemorySpout
from streamgpu.connectors.postgres import PostgresSink
from streamgpu.connectors.shell import ShellSpout

__all__ = [
    "ArrowSpout",
    "ConsoleSink",
    "FileSink",
    "FileSpout",
    "KafkaSink",
    "KafkaSpout",
    "MemorySink",
    "MemorySpout",
    "PostgresSink",
    "SchemaRegistry",
    "ShellSpout",
]
