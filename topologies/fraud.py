"""Scores card payments with a model, on features from each card's history, and prints the suspicious ones.

streamgpu run topologies/fraud.py
streamgpu run topologies/fraud.py --param source=payments --param servers=localhost:9092 --param model=fraud.onnx
"""

import math

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import streamgpu as sg
from streamgpu.connectors import ConsoleSink, FileSpout, KafkaSpout
from streamgpu.topologies.generated import Generated, Numbers, draw

PAYMENT = pa.schema(
    {"card": pa.int64(), "amount": pa.float64(), "lat": pa.float64(), "lon": pa.float64(), "ts": pa.int64()}
)
FEATURES = ["size", "burst", "speed"]
EARTH_KM = 6371.0


@sg.udf
def kilometres(lat: float, lon: float, other_lat: float, other_lon: float) -> float:
    """Along the Earth's surface."""
    north, east = math.radians(other_lat - lat), math.radians(other_lon - lon)
    narrowing = math.cos(math.radians(lat)) * math.cos(math.radians(other_lat))
    return 2 * EARTH_KM * math.asin(min(1, math.sqrt(math.sin(north / 2) ** 2 + narrowing * math.sin(east / 2) ** 2)))


def example_model(features: NDArray[np.float64]) -> NDArray[np.float64]:
    """A logistic model whose weights were made up, not trained. Pass your own as `model`."""
    logits = features @ np.array([2.0, 0.5, 1.2]) - 14
    return np.asarray(1 / (1 + np.exp(-logits)), np.float64)


def build(
    source: str | None = None, servers: str | None = None, model: str | None = None, threshold: float = 0.5
) -> sg.Topology:
    """`source` is a file or, with `servers`, a topic; without one, payments are made up.

    `model` is an ONNX file that takes `FEATURES`, and has one output: the chance of fraud.
    """
    spout: sg.Spout = Generated(made_up_payments, 100_000)
    if source is not None:
        spout = KafkaSpout(source, servers=servers, schema=PAYMENT) if servers else FileSpout(source, schema=PAYMENT)

    topology = sg.Topology("fraud")
    payments = topology.spout("payments", spout, event_time="ts", max_delay="2s")
    amount, lat, lon, ts = map(sg.col, ("amount", "lat", "lon", "ts"))
    hours = ((ts - ts.shift()) / 3_600_000).clip(1 / 60)
    (
        payments.key_by("card")
        .in_order(forget_after="30d")
        .with_columns(
            size=(amount / amount.rolling_mean(20, min_samples=1)).log(),
            burst=(amount > 0).rolling_sum("10m"),
            speed=(1 + kilometres(lat, lon, lat.shift(), lon.shift()) / hours).log().fill_null(0),
        )
        .score(model or example_model, FEATURES, schema=pa.schema({"risk": pa.float64()}))
        .filter(sg.col("risk") > threshold)
        .select("card", "amount", "ts", "risk")
        .sink("out", ConsoleSink())
    )
    return topology


def made_up_payments(n: Numbers) -> pa.RecordBatch:
    """One a second, on 2,000 cards that stay at home. But one in a thousand is large and is made far away."""
    card, stolen = draw(n, 1, 2000), draw(n, 2, 1000) == 0
    place = np.where(stolen, n, card)
    columns = {
        "card": card,
        "amount": (500 + draw(n, 3, 5000)) * np.where(stolen, 30, 1) / 100,
        "lat": draw(place, 4, 12_000) / 100 - 60,
        "lon": draw(place, 5, 36_000) / 100 - 180,
        "ts": 1_700_000_000_000 + 1000 * n,
    }
    return pa.record_batch(columns, schema=PAYMENT)
