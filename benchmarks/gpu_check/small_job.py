"""`python -m benchmarks.gpu_check.small_job BIDS`: the reference job and a search on "cuda", held to the CPU's answers.

It is short enough to run under a tool that slows every kernel a hundred times.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

import streamgpu as sg
from benchmarks.suite.answers import check, read_answer
from streamgpu.connectors import MemorySink, MemorySpout
from streamgpu.topologies import hot_auctions
from streamgpu.topologies.bids import write_bids

_POINTS, _WIDTH = 4096, 16
"""Enough for "auto" to give the search a GPU."""
_BIDS_PER_QUERY = 100


def search(queries: int) -> tuple[sg.Topology, MemorySink]:
    random = np.random.default_rng(7)
    vectors = pa.FixedSizeListArray.from_arrays(random.standard_normal(queries * _WIDTH, np.float32), _WIDTH)
    topology, sink = sg.Topology("search"), MemorySink()
    stream = topology.spout("queries", MemorySpout(pa.table({"vector": vectors})))
    stream.nearest("vector", random.standard_normal((_POINTS, _WIDTH))).select("neighbor", "distance").sink("out", sink)
    return topology, sink


def check_search(queries: int, device: str) -> None:
    (topology, sink), answers = search(queries), []
    for each in device, "cpu":
        topology.run(device=each)
        answers.append(sink.table())
    if len(answers[0]) != queries or not answers[0].equals(answers[1]):
        raise RuntimeError(f"The search on {device} did not give the CPU's answer.")


def main(bids: int) -> None:
    with tempfile.TemporaryDirectory() as work:
        write_bids(source := Path(work, "bids.jsonl"), bids)
        for device in "cuda", "cpu":
            hot_auctions.build(str(source), out=f"{work}/{device}").run(device=device, threads=2)
        check("The reference job on cuda", read_answer(Path(work, "cuda")), read_answer(Path(work, "cpu")))
    check_search(bids // _BIDS_PER_QUERY, "cuda")


if __name__ == "__main__":
    main(int(sys.argv[1]))
