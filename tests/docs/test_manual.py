"""The manual's examples run, and its links lead somewhere."""

import os
import re
import socket
import sys
import types
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import streamgpu as sg
from streamgpu import connectors
from streamgpu.web import prometheus
from tests.harness import Pushed

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# These would reach a server, or read a file, that only the reader has. They are compiled, and not run.
NOT_RUN = re.compile(r"s3://|https?://|cafile=|\.onnx|cluster=|PostgresCdcSpout\(|debezium")
TEXT, REAL = "user page line symbol shop sensor", "value x y amount"
WHOLE = "auction bidder price ts card id seller ad order_id"
ROW = pa.schema(
    [
        *((name, pa.string()) for name in TEXT.split()),
        *((name, pa.float64()) for name in REAL.split()),
        *((name, pa.int64()) for name in WHOLE.split()),
    ]
)
STREAMS = "bids clicks views people auctions trades quotes points readings payments orders lines"


def examples(page):
    return re.findall(r"^```py(?:thon)?\n(.*?)^```", page.read_text(), re.S | re.M)


def taken_for_granted(example):
    """What a fragment may use without making it: the usual imports, a topology, and streams with the usual columns."""
    topology, row = sg.Topology("manual"), ROW
    if "bidder.country" in example:
        row = ROW.set(ROW.get_field_index("bidder"), pa.field("bidder", pa.struct({"country": pa.string()})))
    if '"embedding"' in example:
        row = row.append(pa.field("embedding", pa.list_(pa.float32(), 2)))
    streams = {
        name: topology.spout(f"given-{name}", Pushed(row), event_time="ts", max_delay="1s") for name in STREAMS.split()
    }
    schemas = {"BID": ROW, "EVENT": ROW, "USER": pa.schema({"id": pa.string(), "country": pa.string()})}
    public = {name: getattr(connectors, name) for name in connectors.__all__}
    modules = {"sg": sg, "pa": pa, "pc": pc, "np": np}
    return modules | public | streams | schemas | {"topology": topology, "first_centers": [[0, 0], [1, 1]]}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """One with the files that examples name, and no network."""
    import pyarrow.parquet as pq

    def refuse(*arguments, **_):
        raise AssertionError(f"an example reached for the network: {arguments}")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.chdir(tmp_path)
    os.mkdir("flights")
    with pa.output_stream("flights/1.csv.gz") as file:
        file.write(b"origin,dep_delay,time_hour\nEWR,2,2013-01-01T10:00:00Z\n")
    pq.write_table(pa.table({"id": [1], "item": ["lamp"]}), "auctions.parquet")
    np.save("embeddings.npy", np.arange(40, dtype=np.float32).reshape(20, 2))
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, folder, monkeypatch):
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, "manual", module)
    names = vars(module)
    for number, example in enumerate(examples(page), 1):
        file = folder / f"example_{number}.py"  # A udf is compiled from its source.
        file.write_text(example)
        code = compile(example, str(file), "exec")
        if NOT_RUN.search(example):
            continue
        # What a newcomer copies first must stand alone.
        alone = number == 1 and page.name in ("README.md", "tutorial.md")
        for name, value in ({} if alone else taken_for_granted(example)).items():
            if name not in names or isinstance(value, sg.Stream | sg.Topology):
                names[name] = value
        exec(code, names)
        for name in [each for each in names if each.startswith("test_")]:
            names.pop(name)()


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    found = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [link for link in found if "://" not in link]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not leads_somewhere(link)] == []


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} - set(links(ROOT / "README.md")) == set()


def test_every_metric_is_documented():
    text = (ROOT / "docs/operations.md").read_text()
    assert [name for name in prometheus._FAMILIES if f"`{name}`" not in text] == []
