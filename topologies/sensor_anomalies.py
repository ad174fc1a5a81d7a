"""Raises an alarm for each reading that is far from its sensor's recent ones, and counts how many were right.

streamgpu run topologies/sensor_anomalies.py --param folder=anomalies

The folder has a CSV file of `timestamp` and `value` for each sensor, as the Numenta Anomaly Benchmark does. If it also
has that benchmark's labelled windows, a line for each sensor is printed in place of the alarms.
"""

import json
from datetime import datetime
from pathlib import Path

import pyarrow as pa

import streamgpu as sg
from streamgpu.connectors import ConsoleSink, FileSpout, MemorySpout

READING = pa.schema({"timestamp": pa.timestamp("s"), "value": pa.float64()})
WINDOW = pa.schema({"sensor": pa.string(), "start": pa.timestamp("s"), "end": pa.timestamp("s")})
LABELS = "anomaly_windows.json"


def build(folder: str, history: int = 288, threshold: float = 4.0) -> sg.Topology:
    """A reading is judged by the `history` before it: by default a day's, at one every five minutes."""
    topology = sg.Topology("sensor-anomalies")
    sensors = [
        topology.spout(file.stem, FileSpout(file, schema=READING), event_time="timestamp").with_columns(
            sensor=sg.lit(file.stem)
        )
        for file in sorted(Path(folder).glob("*.csv"))
    ]
    if not sensors:
        raise sg.TopologyError(f"{folder} has no CSV files.")
    scored = sensors[0].union(*sensors[1:]).key_by("sensor").anomaly_score("value", history)
    alarm = sg.col("anomaly_score") > threshold
    if not Path(folder, LABELS).exists():
        scored.filter(alarm).sink("out", ConsoleSink())
        return topology

    windows = topology.spout("labels", MemorySpout(read_labels(Path(folder, LABELS))), event_time="start")
    labelled = (sg.col("timestamp") <= sg.col("end")).fill_null(False)
    (
        scored.join_asof(windows, by="sensor")
        .key_by("sensor")
        .window(sg.session("365d"))
        .aggregate(
            readings=sg.count(),
            labelled=sg.col("start").filter(labelled).n_unique(),
            found=sg.col("start").filter(labelled & alarm).n_unique(),
            alarms=sg.col("value").filter(alarm).count(),
            false_alarms=sg.col("value").filter(alarm & ~labelled).count(),
        )
        .select("sensor", "readings", "labelled", "found", "alarms", "false_alarms")
        .sink("out", ConsoleSink())
    )
    return topology


def read_labels(file: Path) -> pa.Table:
    windows = [
        {"sensor": Path(name).stem, "start": datetime.fromisoformat(start), "end": datetime.fromisoformat(end)}
        for name, spans in json.loads(file.read_text()).items()
        for start, end in spans
    ]
    return pa.Table.from_pylist(windows, WINDOW)
