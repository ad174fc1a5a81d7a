"""Files in and out: JSON lines, CSV and Parquet, and for reading also Avro and text."""

from streamgpu.connectors.files.sink import FileSink
from streamgpu.connectors.files.spout import FileSpout

__all__ = ["FileSink", "FileSpout"]
