"""How each engine is started."""

import dataclasses
import importlib.util
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.jobs.flink.scripts import script
from benchmarks.suite.environments import JOBS, class_path, python, version
from benchmarks.suite.task import Task


def _as_json(task: Task) -> list[str]:
    return [json.dumps(dataclasses.asdict(task))]


@dataclass(frozen=True)
class Engine:
    name: str
    title: str
    program: Callable[[], list[str]]
    """The start of its command. Calling this installs the engine, if need be."""
    arguments: Callable[[Task], list[str]] = _as_json
    leaves_windows_open: bool = False
    """Whether the end of the input fails to close the last windows."""
    resident: bool = False
    """Whether one process does all of a race's tasks. The noise in a JVM's start-up would drown the work."""


def _installed(name: str, title: str, **traits: bool) -> Engine:
    def program() -> list[str]:
        return [python(name), "-I", str(JOBS / f"{name}.py")]

    return Engine(name, f"{title} {version(name)}", program, **traits)


def _local(name: str, title: str) -> Engine:
    return Engine(name, title, lambda: [sys.executable, "-P", str(JOBS / f"{name}.py")])


def _java(name: str, heap: str, main: str) -> Callable[[], list[str]]:
    opened = [f"--add-opens=java.base/java.{package}=ALL-UNNAMED" for package in ("lang", "util", "time", "nio")]
    flags = [f"-Xmx{heap}", "-XX:+UseParallelGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=error", *opened]
    return lambda: ["java", *flags, "-cp", class_path(name), main]


def _flink(heap: str) -> Engine:
    title = f"Flink SQL {version('flink')}"
    return Engine("flink", title, _java("flink", heap, "Scripts"), lambda task: [script(task)], resident=True)


OURS = Engine("streamgpu", "streamgpu", lambda: [sys.executable, "-m", "benchmarks.jobs.ours"])
DUCKDB = _installed("duckdb", "DuckDB")
FAISS = _installed("faiss", "FAISS")
CHDB = _installed("chdb", "chdb")
BYTEWAX = _installed("bytewax", "Bytewax")
PATHWAY = _installed("pathway", "Pathway")
SPARK = _installed("spark", "Spark Structured Streaming", leaves_windows_open=True, resident=True)
QUIX = _installed("quix", "Quix Streams", leaves_windows_open=True)
FLINK = _flink("1g")
ROOMY_FLINK = _flink("6g")
"""Nexmark's joins keep their state on the heap."""
ROCKSDB_FLINK = dataclasses.replace(FLINK, title=f"Flink SQL on RocksDB {version('flink')}")
"""It uses RocksDB for a task that has a `memory_limit`."""
STORM = Engine(
    "storm", f"Storm {version('storm')}", _java("storm", "1g", "HotAuctions"), lambda task: [task.source, task.out]
)
BY_HAND = _local("pyarrow", "confluent-kafka with pyarrow")
PEERS = [DUCKDB, CHDB, FLINK, SPARK, STORM, BYTEWAX, PATHWAY, QUIX, BY_HAND, FAISS]
ORACLE = _local("duckdb", "DuckDB") if importlib.util.find_spec("duckdb") else _local("pyarrow", "pyarrow")
"""It runs in this environment, so that ours can be measured with nothing installed. A GPU host need not have DuckDB."""
