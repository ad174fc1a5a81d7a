"""Exact nearest neighbours on one thread, beside FAISS's flat index.

Ours is a whole job, from planning to the sink. FAISS is timed on its search alone, and its float32 answers need only be
near enough.
"""

import platform
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import streamgpu as sg
from benchmarks.suite import processes
from benchmarks.suite.bench import Bench, note
from benchmarks.suite.engines import FAISS
from benchmarks.suite.figures import Figure
from streamgpu.connectors import ArrowSpout, MemorySink

_QUERIES, _POINTS, _WIDTH = 1_000_000, 4096, 64
_CHECKED = 300
_TARGETS = {1: 2, 10: None}
_RATE = "M queries per CPU-second"


def nearest(bench: Bench) -> Iterator[Figure]:
    random = np.random.default_rng(7)
    points = random.standard_normal((_POINTS, _WIDTH), np.float32)
    queries = random.standard_normal((bench.size(_QUERIES), _WIDTH), np.float32)
    checked = random.choice(len(queries), _CHECKED, replace=False)
    gaps = np.array([((points - queries[row].astype(np.float64)) ** 2).sum(axis=1) for row in checked])
    np.save(bench.work / "points.npy", points)
    np.save(bench.work / "queries.npy", queries)
    for k, target in _TARGETS.items():
        expected, ours, theirs = np.argsort(gaps, axis=1, kind="stable")[:, :k], [], []
        _ours(points, queries[:100], k)  # Loads the kernels.
        for _ in range(bench.rounds(3)):
            seconds, found = _ours(points, queries, k)
            if found.shape != (len(queries), k) or not np.array_equal(found[checked], expected):
                raise RuntimeError("streamgpu's neighbours are not NumPy's.")
            ours.append(len(queries) / seconds / 1e6)
            note(f"  streamgpu, {len(queries):,} queries: {seconds:.2f} s of CPU")
            if FAISS.name in bench.peers:
                seconds, near = _faiss(bench.work, k)
                distances = (np.take_along_axis(gaps, each, axis=1) for each in (near[checked], expected))
                if not np.allclose(*distances, rtol=1e-4) or (near == found).mean() < 0.999:
                    raise RuntimeError("FAISS's neighbours are not NumPy's, or not ours.")
                theirs.append(len(queries) / seconds / 1e6)
                note(f"  {FAISS.title}, {len(queries):,} queries: {seconds:.2f} s of CPU")
        work = f"The {f'{k} ' * (k > 1)}nearest of {_POINTS:,} vectors of {_WIDTH}"
        yield Figure(work, _RATE, ours, FAISS.title, theirs, target) if theirs else Figure(work, _RATE, ours)


def _ours(points: NDArray[np.float32], queries: NDArray[np.float32], k: int) -> tuple[float, NDArray[np.int64]]:
    table = pa.table({"vector": pa.FixedSizeListArray.from_arrays(queries.ravel(), _WIDTH)})
    started, topology, sink = time.process_time(), sg.Topology("nearest", latency="1s"), MemorySink()
    found = topology.spout("queries", ArrowSpout(table)).nearest("vector", points, k=k)
    found.select("neighbors", "distances").sink("out", sink)
    topology.run(threads=1, device="cpu")
    seconds = time.process_time() - started
    return seconds, sink.table()["neighbors"].combine_chunks().flatten().to_numpy().reshape(-1, k)


def _faiss(folder: Path, k: int) -> tuple[float, NDArray[np.int64]]:
    command = ["env", "-u", "OPENBLAS_L2_SIZE", *FAISS.program(), str(folder), str(k)]
    with processes.started(command, _blas_settings()) as running:
        _, cpu_seconds = running.reply("cost")
    return cpu_seconds, np.load(folder / "faiss.npy")


def _blas_settings() -> dict[str, str]:
    """FAISS's wheel has an old OpenBLAS, which takes a new CPU for one with no AVX, and is then 3 or 4 times slower."""
    settings, details = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}, Path("/proc/cpuinfo")
    flags = details.read_text().split() if platform.machine() == "x86_64" and details.exists() else []
    if "avx2" in flags:
        settings["OPENBLAS_CORETYPE"] = "SkylakeX" if "avx512bw" in flags else "Haswell"
    return settings
