"""The reference job on a GPU, beside all the host's cores. It needs only numpy and pyarrow, and installs nothing."""

from collections.abc import Iterator

from benchmarks.suite.bench import Bench
from benchmarks.suite.bids import Bids
from benchmarks.suite.engines import ORACLE, OURS
from benchmarks.suite.figures import Figure
from benchmarks.suite.files import LARGE, SMALL
from streamgpu.devices.cpu import core_count
from streamgpu.devices.registry import get_device


def gpu(bench: Bench) -> Iterator[Figure]:
    work = f"Reference job, on {get_device('cuda').describe()}"
    pairs = [
        tuple(case.but(threads=core_count(), device=device) for case in bench.pair(engine, Bids(LARGE), SMALL))
        for engine, device in ((OURS, "cuda"), (OURS, "cpu"), (ORACLE, "cpu"))
    ]
    on_gpu, *on_host = bench.race(pairs, 5)
    for host in on_host:
        yield Figure(work, "M events a second", on_gpu.per_second, f"{host.engine.title} on all cores", host.per_second)
