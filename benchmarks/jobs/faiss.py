"""FAISS's flat index on one thread: `faiss.py FOLDER K`. Only its search is timed, at its best block sizes."""

import sys
import time
from pathlib import Path

import faiss
import numpy as np

folder, k = Path(sys.argv[1]), int(sys.argv[2])
points, queries = np.load(folder / "points.npy"), np.load(folder / "queries.npy")
faiss.omp_set_num_threads(1)
index = faiss.IndexFlatL2(points.shape[1])
index.add(points)


def search(rows: np.ndarray, blocks: tuple[int, int]) -> tuple[float, float, np.ndarray]:
    faiss.cvar.distance_compute_blas_query_bs, faiss.cvar.distance_compute_blas_database_bs = blocks
    wall, cpu = time.perf_counter(), time.process_time()
    _, found = index.search(rows, k)
    return time.perf_counter() - wall, time.process_time() - cpu, found


default = faiss.cvar.distance_compute_blas_query_bs, faiss.cvar.distance_compute_blas_database_bs
best = min([default, (256, 1024), (512, 256), (128, 512)], key=lambda blocks: search(queries[:16_384], blocks)[1])
wall_seconds, cpu_seconds, neighbors = search(queries, best)
np.save(folder / "faiss.npy", neighbors)
print("cost", wall_seconds, cpu_seconds)
