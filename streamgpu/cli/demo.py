"""The reference job on made-up bids, in a folder that is removed afterwards."""

import tempfile
from pathlib import Path

from streamgpu.cli.running import run_topology
from streamgpu.dsl.options import Options
from streamgpu.topologies import hot_auctions
from streamgpu.topologies.bids import write_bids

_SHOWN = 5


def run_demo(events: int, threads: int | None, device: str) -> None:
    import pyarrow.parquet as pq

    with tempfile.TemporaryDirectory(prefix="streamgpu-demo-") as folder:
        source, out = Path(folder, "bids.jsonl"), Path(folder, "out")
        topology = hot_auctions.build(str(source), out=str(out))
        print(topology.explain(threads=threads, device=device))
        print(f"\nWriting {events:,} bids as JSON. The first run also compiles its kernels.\n", flush=True)
        write_bids(source, events)
        run_topology(topology, Options.checked(threads=threads, device=device))
        files = sorted(out.glob("auctions/*.parquet"))
        rows = pq.read_table(files).sort_by([("total", "descending")]).slice(0, _SHOWN).to_pylist() if files else []
    print(f"\nThe hottest auctions:\n  {'window start':<19} {'auction':>8} {'bids':>5} {'total':>11} {'top':>9}")
    for row in rows:
        start = f"{row['window_start']:%Y-%m-%d %H:%M:%S}"
        print(f"  {start} {row['auction']:>8} {row['bids']:>5} {row['total']:>11,} {row['top']:>9,}")
    print(f"\nThe job is in {hot_auctions.__file__}")
