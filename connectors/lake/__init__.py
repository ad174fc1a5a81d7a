"""Lake tables: Delta and Iceberg."""

from streamgpu.connectors.lake.delta_sink import DeltaSink
from streamgpu.connectors.lake.delta_spout import DeltaSpout
from streamgpu.connectors.lake.iceberg_sink import IcebergSink

__all__ = ["DeltaSink", "DeltaSpout", "IcebergSink"]
