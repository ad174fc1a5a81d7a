"""Installs each peer once, in a folder of its own outside the checkout."""

import fcntl
import os
import shutil
import subprocess
import sys
import zlib
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).parents[2]
JOBS = ROOT / "benchmarks" / "jobs"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "streamgpu-benchmarks"

PACKAGES = {
    "duckdb": ["duckdb==2.0.1"],
    "faiss": ["faiss-cpu==1.16.1"],
    "chdb": ["chdb==4.6.0"],
    "spark": ["pyspark==4.3.0"],
    "bytewax": ["bytewax==0.21.1", "orjson"],
    "quix": ["quixstreams==3.28.1"],
    # Pathway does not import with later releases of OpenTelemetry.
    "pathway": ["pathway==0.33.0", "opentelemetry-api<1.39", "opentelemetry-sdk<1.39"],
}
"""The first of each is the peer itself."""
ARTIFACTS = {
    "flink": [
        "org.apache.flink:flink-clients:2.2.1",  # The Kafka connector is not yet released for a later Flink.
        "org.apache.flink:flink-table-api-java-bridge:2.2.1",
        "org.apache.flink:flink-table-planner-loader:2.2.1",
        "org.apache.flink:flink-table-runtime:2.2.1",
        "org.apache.flink:flink-connector-files:2.2.1",
        "org.apache.flink:flink-statebackend-rocksdb:2.2.1",
        "org.apache.flink:flink-json:2.2.1",
        "org.apache.flink:flink-parquet:2.2.1",
        "org.apache.flink:flink-sql-connector-kafka:5.0.0-2.2",
        "org.apache.hadoop:hadoop-client-runtime:3.4.1",  # Parquet needs it.
        "org.slf4j:slf4j-simple:1.7.36",
    ],
    "storm": ["org.apache.storm:storm-server:2.8.3", "com.fasterxml.jackson.core:jackson-core:2.19.0"],
}


def version(peer: str) -> str:
    return PACKAGES[peer][0].split("==")[1] if peer in PACKAGES else ARTIFACTS[peer][0].split(":")[2]


def python(peer: str) -> str:
    """Return the interpreter of the peer's virtual environment."""

    def install(folder: Path) -> None:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [folder / "bin" / "python", "-I", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, *PACKAGES[peer]], check=True)

    return str(_once(peer, repr((sys.version, PACKAGES[peer])), install) / "bin" / "python")


def class_path(peer: str) -> str:
    """Return the peer's jars, and our classes from `jobs/PEER` compiled against them."""

    def fetch(folder: Path) -> None:
        entry = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
        entries = "".join(entry.format(*artifact.split(":")) for artifact in ARTIFACTS[peer])
        (folder / "pom.xml").write_text(
            "<project><modelVersion>4.0.0</modelVersion><groupId>streamgpu</groupId>"
            f"<artifactId>{peer}</artifactId><version>1</version><dependencies>{entries}</dependencies></project>"
        )
        goal = ["dependency:copy-dependencies", "-DincludeScope=runtime", "-DoutputDirectory=."]
        subprocess.run(["mvn", "--batch-mode", "--quiet", *goal], cwd=folder, check=True)

    jars = f"{_once(peer, repr(ARTIFACTS[peer]), fetch)}/*"
    sources = sorted((JOBS / peer).glob("*.java"))

    def build(folder: Path) -> None:
        subprocess.run(["javac", "-proc:none", "-cp", jars, "-d", folder, *sources], check=True)

    classes = _once(f"{peer}-classes", jars + "".join(source.read_text() for source in sources), build)
    return os.pathsep.join([str(classes), str(JOBS / peer), jars])


def _once(name: str, recipe: str, make: Callable[[Path], None]) -> Path:
    """A changed recipe gets a new folder. One that was left half made is made again."""
    folder = CACHE / "peers" / f"{name}-{zlib.crc32(recipe.encode()):08x}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(folder.parent / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            print(f"Installing {name} in {folder}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            (folder / "complete").touch()
    return folder
