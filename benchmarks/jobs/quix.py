"""Quix Streams, on a topic keyed by auction. It writes CSV, and leaves the last windows open.

It has no changelog topics, since no other engine in this row makes its state durable.
"""

import json
import sys
from pathlib import Path

from quixstreams import Application
from quixstreams.dataframe.windows import Count, Max, Sum

task = json.loads(sys.argv[1])
out = Path(task["out"])
(out / "auctions").mkdir()
left = task["events"]


def processed(topic: str, partition: int, offset: int) -> None:
    global left
    left -= 1
    if not left:
        application.stop()


def write(window: dict, key: str, timestamp: int, headers: object) -> None:
    file.write(f"{window['start']},{key},{window['bids']},{window['total']},{window['top']}\n")


no_telemetry = {"enable.metrics.push": False}
application = Application(
    broker_address=task["servers"],
    auto_offset_reset="earliest",
    consumer_group=out.name,
    consumer_extra_config=no_telemetry,
    producer_extra_config=no_telemetry,
    state_dir=out / "state",
    use_changelog_topics=False,
    on_message_processed=processed,
    loglevel="WARNING",
)
topic = application.topic(task["source"], key_deserializer="str", timestamp_extractor=lambda bid, *_: bid["ts"])
kept = application.dataframe(topic).filter(lambda bid: bid["price"] >= 100)
totals = kept.tumbling_window(10_000, grace_ms=2_000).agg(bids=Count(), total=Sum("price"), top=Max("price"))
totals.final(closing_strategy="partition").update(write, metadata=True)
with open(out / "auctions" / "all.csv", "w") as file:
    application.run()
