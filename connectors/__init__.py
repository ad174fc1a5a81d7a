"""Spouts and sinks."""

import importlib
from typing import TYPE_CHECKING

from streamgpu.connectors.arrow import ArrowSpout
from streamgpu.connectors.console import ConsoleSink
from streamgpu.connectors.files import FileSink, FileSpout
from streamgpu.connectors.memory import MemorySink, MemorySpout
from streamgpu.connectors.shell import ShellSpout

if TYPE_CHECKING:
    from streamgpu.connectors.kafka import KafkaSink, KafkaSpout, SchemaRegistry
    from streamgpu.connectors.lake import DeltaSink, DeltaSpout, IcebergSink
    from streamgpu.connectors.postgres import PostgresCdcSpout, PostgresSink
else:
    # These take long to import, so a job pays only for those that it names.
    _ON_DEMAND = {
        "DeltaSink": "lake",
        "DeltaSpout": "lake",
        "IcebergSink": "lake",
        "KafkaSink": "kafka",
        "KafkaSpout": "kafka",
        "SchemaRegistry": "kafka",
        "PostgresSink": "postgres",
        "PostgresCdcSpout": "postgres",
    }

    def __getattr__(name: str) -> type:
        if name not in _ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_ON_DEMAND[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "ArrowSpout",
    "ConsoleSink",
    "DeltaSink",
    "DeltaSpout",
    "FileSink",
    "FileSpout",
    "IcebergSink",
    "KafkaSink",
    "KafkaSpout",
    "MemorySink",
    "MemorySpout",
    "PostgresCdcSpout",
    "PostgresSink",
    "SchemaRegistry",
    "ShellSpout",
]
