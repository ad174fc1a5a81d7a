"""The Yahoo streaming benchmark's job: views of advertisements, counted by campaign in ten-second windows.

streamgpu run topologies/advertising.py
streamgpu run topologies/advertising.py --param source=ad-events --param servers=localhost:9092 --param ads=ads.csv
"""

import pyarrow as pa

import streamgpu as sg
from streamgpu.connectors import ConsoleSink, FileSpout, KafkaSpout
from streamgpu.topologies.generated import Generated, Numbers, pick

EVENT = pa.schema({"ad_id": pa.string(), "event_type": pa.string(), "event_time": pa.int64()})
AD = pa.schema({"ad_id": pa.string(), "campaign_id": pa.string()})
MADE_UP_ADS = pa.table([[f"ad-{n}" for n in range(1000)], [f"campaign-{n // 10}" for n in range(1000)]], schema=AD)


def build(source: str | None = None, servers: str | None = None, ads: str | None = None) -> sg.Topology:
    """`source` is a file or, with `servers`, a topic. `ads` is a file of each ad's campaign. Both can be made up."""
    spout: sg.Spout = Generated(made_up_events, 200_000)
    if source is not None:
        spout = KafkaSpout(source, servers=servers, schema=EVENT) if servers else FileSpout(source, schema=EVENT)

    topology = sg.Topology("advertising")
    (
        topology.spout("events", spout, event_time="event_time", max_delay="2s")
        .filter(sg.col("event_type") == "view")
        .join(MADE_UP_ADS if ads is None else FileSpout(ads, schema=AD), on="ad_id")
        .key_by("campaign_id")
        .window(sg.tumbling("10s"))
        .aggregate(views=sg.count())
        .sink("out", ConsoleSink())
    )
    return topology


def made_up_events(n: Numbers) -> pa.RecordBatch:
    """Ten a millisecond."""
    ad_id = pick(n, 1, MADE_UP_ADS["ad_id"].chunk(0))
    event_type = pick(n, 2, pa.array(["view", "click", "purchase"]))
    return pa.record_batch([ad_id, event_type, 1_700_000_000_000 + n // 10], schema=EVENT)
