"""Runs one of Nexmark's queries on made-up events.

streamgpu run topologies/nexmark/job.py --param query=5
streamgpu run topologies/nexmark/job.py --param query=10 --param events=10000000 --param out=bids
"""

import streamgpu as sg
from streamgpu.connectors import ConsoleSink, FileSink
from streamgpu.connectors.files.sink import IfExists
from streamgpu.topologies.nexmark.events import Events
from streamgpu.topologies.nexmark.queries import QUERIES, AuctionSite


def build(query: int, events: int = 100_000, out: str | None = None, if_exists: IfExists = "fail") -> sg.Topology:
    """The results are printed, or written as Parquet into the folder `out`. `if_exists` is the FileSink's."""
    folders = ("day", "minute") if query == 10 else ()
    sink = ConsoleSink() if out is None else FileSink(out, if_exists=if_exists, partition_by=folders)
    return connect(query, Events(events), sink)


def connect(query: int, events: Events, sink: sg.Sink) -> sg.Topology:
    if not 0 <= query < len(QUERIES):
        raise sg.TopologyError(f"there is no query {query}: they are numbered from 0 to {len(QUERIES) - 1}.")
    topology = sg.Topology(f"nexmark-q{query}")
    QUERIES[query](AuctionSite(topology, events)).sink("out", sink)
    return topology
