"""The connectors that keep nothing: 'print' and 'blackhole'."""

import pyarrow as pa

from streamgpu.connectors import ConsoleSink
from streamgpu.core.sink import Sink
from streamgpu.dsl.exploring import DiscardingSink
from streamgpu.scripts.connectors.base import TableConnector
from streamgpu.scripts.options import KnownOptions


class PrintConnector(TableConnector):
    """Prints each row as a line of JSON."""

    stores_rows = False
    console = ConsoleSink

    def known_options(self) -> KnownOptions:
        refused = {"print-identifier": "Select a constant column.", "standard-error": "Rows go to standard output."}
        return KnownOptions(refused=refused)

    def sink(self, schema: pa.Schema, overwrite: bool) -> Sink:
        return ConsoleSink()


class BlackholeConnector(TableConnector):
    """Discards every row."""

    stores_rows = False

    def sink(self, schema: pa.Schema, overwrite: bool) -> Sink:
        return DiscardingSink()
