"""Requests and the exact 95th percentile of their latency, by route and minute, from a raw nginx access log.

streamgpu run topologies/route_latency.py --param source=access.log

The log is in nginx's `combined` format, with `$request_time` added at the end:

10.0.0.1 - - [05/Mar/2024:21:34:02 +0100] "GET /cart?id=7 HTTP/1.1" 200 512 "-" "curl/8.5.0" 0.031
"""

import streamgpu as sg
from streamgpu.connectors import ConsoleSink, FileSink, FileSpout

LINE = r'^\S+ \S+ \S+ \[(?P<time>[^\]]+)\] "\S+ (?P<route>[^ ?"]+)[^"]*" \d+ \d+ "[^"]*" "[^"]*" (?P<seconds>[\d.]+)$'


def build(source: str, out: str = "latency") -> sg.Topology:
    """`out` is a folder, for Parquet files. A line that is no request, such as a port scan leaves, is printed."""
    field = sg.col("line").str.extract_groups(LINE).struct.field
    topology = sg.Topology("route-latency")
    log = topology.spout("log", FileSpout(source, format="text"), event_time=field("time"), max_delay="1m")
    (
        log.select(route=field("route"), seconds=field("seconds").cast(float))
        .key_by("route")
        .window(sg.tumbling("1m"))
        .aggregate(requests=sg.count(), p95=sg.col("seconds").quantile(0.95, interpolation="linear"))
        .sink("out", FileSink(out, format="parquet"))
    )
    log.rejected.sink("bad", ConsoleSink())
    return topology
