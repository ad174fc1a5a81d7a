"""`python -m benchmarks.gpu_check.phases NAME SCALE TESTS` is the process of one phase."""

import dataclasses
import faulthandler
import functools
import importlib.metadata
import math
import multiprocessing
import platform
import signal
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from packaging.requirements import Requirement

import streamgpu as sg
from benchmarks import sharing as tenants
from benchmarks.gpu_check import device_tests, findings, small_job, tools
from benchmarks.gpu_check.findings import checking
from benchmarks.suite import gpu, report
from benchmarks.suite.bench import Bench
from benchmarks.suite.figures import Figure
from streamgpu.connectors import MemorySink
from streamgpu.devices.base import Lease
from streamgpu.devices.cpu import core_count
from streamgpu.devices.known_answer import check_known_answers, check_replayed_answers
from streamgpu.devices.nvml import read_gpu
from streamgpu.devices.registry import cuda_api, get_device
from streamgpu.kernels.kernel import Kernel
from streamgpu.planner.lowering import make_plan
from streamgpu.scheduler.dispatch import DEFAULT_SHARING
from streamgpu.topologies import hot_auctions
from streamgpu.topologies.nexmark import job as nexmark
from streamgpu.topologies.nexmark.events import Events
from streamgpu.topologies.nexmark.queries import QUERIES

_COMPILERS_PER_PROCESS = 4
"""As many as `streamgpu.kernels.build` starts."""
_SPEED_ROUNDS = 2
_FULL_BATCH_BIDS = 120_000
_PAYMENTS_PER_SECOND, _BACKFILL_BATCH_ROWS, _SHARING_SECONDS = 1_000_000, 1_000_000, 5


@dataclass(frozen=True)
class Options:
    scale: float
    tests: str
    """As for pytest's -k."""

    def size(self, full: int, least: int) -> int:
        return max(least, round(full * self.scale))


def machine(options: Options) -> None:
    with checking("the packages' versions"):
        _check_versions()
    if not _open_device():
        return
    device = get_device("cuda")
    with checking("the driver's version"):
        api = cuda_api(0)
        findings.facts(driver=api.call(api.cu.cuDriverGetVersion))
    with checking("known answers"):
        check_known_answers(device)
    with checking("a graph"):
        if not check_replayed_answers(device):
            raise RuntimeError("none ran, for the reason in the log. Jobs would run, as separate launches")
    with checking("NVML"):
        if (reading := read_gpu(0)).temperature_c is None:
            raise RuntimeError("it does not measure this GPU. Jobs run without it, but its calls are left untested")
        findings.facts(nvml={name: value for name, value in vars(reading).items() if name != "links"})
    with checking("a green context"):
        room = device.quota(Lease("half", share=0.5))
        try:
            if not room.groups:
                raise RuntimeError("the driver gave none, for the reason in the log")
            check_known_answers(device, room.stream())
        finally:
            room.close()


def _check_versions() -> None:
    """The compiler patches Numba's internals, so another version may explain any failure that follows."""
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    versions, wrong = {}, []
    for wanted in map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["gpu"]]):
        try:
            versions[wanted.name] = found = importlib.metadata.version(wanted.name)
        except importlib.metadata.PackageNotFoundError:
            versions[wanted.name] = None  # A check that needs it will fail by itself.
        else:
            if not wanted.specifier.contains(found, prereleases=True):
                wrong.append(f"{wanted.name} is {found}, not {wanted.specifier}")
    findings.facts(python=platform.python_version(), cores=core_count(), packages=versions)
    if wrong:
        raise RuntimeError("; ".join(wrong))


def compile(options: Options) -> None:
    """Fill the cache with the ready-made jobs' kernels, which every process of the tests would else compile at once."""
    if not _open_device():
        return
    parts = math.ceil(core_count() / _COMPILERS_PER_PROCESS)
    # A forked process cannot use the CUDA of its parent.
    with ProcessPoolExecutor(parts, multiprocessing.get_context("spawn")) as pool:
        for device in "cuda", "cpu":
            with checking(f"kernels for {device}"):
                counts = pool.map(functools.partial(_compile_part, options, device, parts), range(parts))
                findings.facts(**{f"kernels_for_{device}": sum(counts)})


def _compile_part(options: Options, device: str, parts: int, part: int) -> int:
    queries = range(options.size(len(QUERIES), 1))[: len(QUERIES)]
    jobs = [nexmark.connect(query, Events(100), MemorySink()) for query in queries]
    kernels = _kernels([hot_auctions.build("bids.jsonl"), small_job.search(1)[0], *jobs], device)[part::parts]
    get_device(device).prepare(kernels)
    return len(kernels)


def _kernels(jobs: Sequence[sg.Topology], device: str) -> list[Kernel]:
    plans = [make_plan(job._graph, threads=threads, device=device) for job in jobs for threads in (1, 4)]
    found = {kernel.digest: kernel for plan in plans for stage in plan.stages for kernel in plan.kernels(stage)}
    return [found[digest] for digest in sorted(found)]


def tests(options: Options) -> None:
    if _open_device():
        emulated = gpu.is_emulated(get_device("cuda"))
        device_tests.run(["-k", options.tests, *device_tests.files()], processes=core_count(), emulated=emulated)


def speed(options: Options) -> None:
    """A wrong answer fails it. A missed target is only a figure."""
    if not _open_device():
        return
    with checking('a search under "auto"'):
        if " on cuda:" not in (text := small_job.search(1)[0].explain()):
            raise RuntimeError(f"it was not given the GPU:\n{text}")
        small_job.check_search(options.size(1000, 10), "auto")
    with tempfile.TemporaryDirectory() as work:
        rounds = _SPEED_ROUNDS if options.scale >= 1 else 1
        for name, figures in gpu.parts(Bench(Path(work), Path(work), [], [], options.scale, rounds)).items():
            with checking(name):
                for figure in figures:
                    _record(figure)


def sanitizer(options: Options) -> None:
    _under_tool("compute-sanitizer", options, tools.sanitize)


def profile(options: Options) -> None:
    _under_tool("ncu", options, lambda tool, command: findings.facts(kernels=tools.profile(tool, command)))


def _under_tool(name: str, options: Options, run: Callable[[str, Sequence[str]], None]) -> None:
    if not _open_device():
        return
    command = [sys.executable, "-m", small_job.__name__, str(options.size(_FULL_BATCH_BIDS, 1000))]
    with checking("the small job by itself"):  # If this fails too, the tool is not to blame.
        subprocess.run(command, check=True)
    if gpu.is_emulated(get_device("cuda")):
        findings.skipped(name, "it needs a real GPU", expected=True)
    elif (tool := tools.find(name)) is None:
        findings.skipped(name, "it is not installed")
    else:
        with checking(f"the small job under {name}"):
            run(tool, command)


def sharing(options: Options) -> None:
    """A real-time job beside a backfill. Lost or repeated alerts fail it, and their latency is only a figure."""
    if not _open_device():
        return
    with checking(f"alerts beside a backfill, under {DEFAULT_SHARING}"):
        bench = tenants.Bench("cuda", options.size(_SHARING_SECONDS, 1))
        backfill = functools.partial(tenants.backfill, options.size(_BACKFILL_BATCH_ROWS, 100))
        rate = options.size(_PAYMENTS_PER_SECOND, 1000)
        latencies, backfilled = bench.beside(rate, backfill, DEFAULT_SHARING)
        figures = [Figure("The backfill", "M events a second", [backfilled / 1e6])]
        for name, percent in ("Median", 50), ("p99", 99):
            work = f"{name} latency of alerts, at {rate:,} payments a second"
            figures.append(Figure(work, "ms", [1000 * float(np.percentile(latencies, percent))]))
        for figure in figures:
            _record(gpu.labelled(figure, get_device("cuda")))


def _open_device() -> bool:
    """Say what "cuda" is. Opening it is no check that passes, since a phase that did nothing more must fail."""
    try:
        device = get_device("cuda")
    except sg.StreamError as error:
        findings.failed("opening the GPU", str(error))
        return False
    findings.facts(device=device.describe(), emulated=gpu.is_emulated(device))
    return True


def _record(figure: Figure) -> None:
    print(report.line(figure))
    findings.figure({name: value for name, value in dataclasses.asdict(figure).items() if value})


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # The log of a phase that overran shows where it was.
    name, scale, chosen = sys.argv[1:]
    globals()[name](Options(float(scale), chosen))
