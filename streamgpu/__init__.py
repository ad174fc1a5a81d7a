"""Stream processing in Python, on compiled CPU and CUDA kernels."""

import importlib
from typing import TYPE_CHECKING

from streamgpu import connectors as connectors
from streamgpu.core import logs as _logs
from streamgpu.core.bolt import Bolt, Collector, Context
from streamgpu.core.connector import InputOrigin, RunStart, SchedulingTraits, TopologyContext
from streamgpu.core.errors import (
    BoltError,
    CheckpointError,
    ClusterError,
    ConnectorError,
    DataError,
    DeviceError,
    EngineError,
    StateLimitError,
    StreamError,
    TopologyError,
    TransientError,
)
from streamgpu.core.sink import Sink
from streamgpu.core.spout import Changelog, Partition, Spout
from streamgpu.core.state import KeyedState, ListState, State
from streamgpu.dsl.patterns import match_time
from streamgpu.dsl.stream import Stream
from streamgpu.expr.api import Expr, coalesce, col, count, lit, struct, when
from streamgpu.expr.udf.api import udf
from streamgpu.formats.encoded import EncodedRecords, EncodedSpout
from streamgpu.operators.python.device_bolt import DeviceBatch, DeviceBolt, DeviceColumn
from streamgpu.operators.windows import count_window, cumulating, hopping, session, tumbling
from streamgpu.topology import Topology

if TYPE_CHECKING:
    from streamgpu.checkpoints.savepoints import Savepoint
    from streamgpu.queries.checkpoint import read_state
    from streamgpu.runtime.control.job import Job
    from streamgpu.runtime.control.report import Report
else:
    # Building a topology does not import the runtime that launches it.
    _ON_DEMAND = {
        "Job": "runtime.control.job",
        "Report": "runtime.control.report",
        "Savepoint": "checkpoints.savepoints",
        "read_state": "queries.checkpoint",
    }

    def __getattr__(name: str) -> object:
        if name not in _ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"streamgpu.{_ON_DEMAND[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


_logs.set_up()

__all__ = [
    "Bolt",
    "BoltError",
    "Changelog",
    "CheckpointError",
    "ClusterError",
    "Collector",
    "ConnectorError",
    "Context",
    "DataError",
    "DeviceBatch",
    "DeviceBolt",
    "DeviceColumn",
    "DeviceError",
    "EncodedRecords",
    "EncodedSpout",
    "EngineError",
    "Expr",
    "InputOrigin",
    "Job",
    "KeyedState",
    "ListState",
    "Partition",
    "Report",
    "RunStart",
    "Savepoint",
    "SchedulingTraits",
    "Sink",
    "Spout",
    "State",
    "StateLimitError",
    "Stream",
    "StreamError",
    "Topology",
    "TopologyContext",
    "TopologyError",
    "TransientError",
    "coalesce",
    "col",
    "count",
    "count_window",
    "cumulating",
    "hopping",
    "lit",
    "match_time",
    "read_state",
    "session",
    "struct",
    "tumbling",
    "udf",
    "when",
]
