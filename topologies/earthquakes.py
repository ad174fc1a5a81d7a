"""Earthquakes by network and UTC day, from the U.S. Geological Survey's GeoJSON features, one to a line.

streamgpu run topologies/earthquakes.py --param path=earthquakes.jsonl
"""

import streamgpu as sg
from streamgpu.connectors import ConsoleSink, FileSpout


def build(path: str, max_delay: str = "7d") -> sg.Topology:
    """The feed is in order of each event's last revision, which can come days after the event."""
    topology = sg.Topology("earthquakes")
    quakes = topology.spout("quakes", FileSpout(path), event_time="properties.time", max_delay=max_delay)
    magnitude = sg.col("properties.mag")
    (
        quakes.key_by(sg.col("properties.net").alias("network"))
        .window(sg.tumbling("1d"))
        .aggregate(quakes=sg.count(), mean_magnitude=magnitude.mean(), strongest=magnitude.max())
        .sink("out", ConsoleSink())
    )
    return topology
