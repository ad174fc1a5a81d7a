"""Pathway, in static mode, since its streaming mode never ends on a file. It has no Parquet sink, so it writes CSV."""

import json
import sys
from pathlib import Path

import pathway as pw

# It sends telemetry only with one of these.
pw.set_license_key(None)
pw.set_monitoring_config(server_endpoint=None)

task = json.loads(sys.argv[1])
Path(task["out"], "auctions").mkdir()
bids = pw.io.jsonlines.read(task["source"], schema=pw.schema_from_types(auction=int, price=int, ts=int), mode="static")
kept = bids.filter(bids.price >= 100)
results = kept.windowby(kept.ts, window=pw.temporal.tumbling(10_000), instance=kept.auction).reduce(
    window_start=pw.this._pw_window_start,
    auction=pw.this._pw_instance,
    bids=pw.reducers.count(),
    total=pw.reducers.sum(pw.this.price),
    top=pw.reducers.max(pw.this.price),
)
pw.io.csv.write(results, Path(task["out"], "auctions", "all.csv"))
pw.run(monitoring_level=pw.MonitoringLevel.NONE, default_logging=False)
