"""The examples in docs/state.md, as they are printed."""

import re
import runpy
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pytest

from streamgpu.testing import Harness
from tests.harness import bag, rows
from tests.state.user.support import keyed_job

PAGE = Path(__file__).parents[3] / "docs" / "state.md"
KILLED = 9

RUN = f"""
import os, sys

when, method = sys.argv[1:]
original = getattr(Ledger, method)

def dies(self, *arguments):
    if when != "before":
        original(self, *arguments)
    os._exit({KILLED})

if when != "never":
    setattr(Ledger, method, dies)
build("shop.db", "ledger.db").run(checkpoint="checkpoints/", checkpoint_interval="1h", at_end="suspend")
"""


@pytest.fixture
def script(tmp_path):
    file = tmp_path / "examples.py"
    file.write_text("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)))
    return file


def test_totals(script):
    schema = pa.schema({"customer": pa.string(), "cents": pa.int64(), "ts": pa.int64()})
    totals = runpy.run_path(script)["Totals"]
    job = Harness(keyed_job(totals(), 2, schema=schema, key="customer"))
    job.push("in", {"customer": ["a", None, "a"], "cents": [1, 2, 4], "ts": [0] * 3})
    job.restore(keyed_job(totals(), 3, schema=schema, key="customer"))
    job.push("in", {"customer": ["a", None, "b"], "cents": [None, 8, 16], "ts": [0] * 3})
    job.finish()
    assert bag(job.output("out")) == {("a", 5): 1, (None, 10): 1, ("b", 16): 1}


def test_silences(script):
    schema = pa.schema({"sensor": pa.string(), "ts": pa.int64()})
    job = Harness(keyed_job(runpy.run_path(script)["Silences"](), schema=schema, key="sensor"))
    job.push("in", {"sensor": ["a", "b"], "ts": [0, 1000]})
    job.push("in", {"sensor": ["a", "c"], "ts": [30_000, 61_000]})
    assert rows(job.output("out")) == [("b", 1000)]
    job.finish()
    assert rows(job.output("out")) == [("b", 1000), ("a", 30_000), ("c", 61_000)]


@pytest.mark.slow
def test_the_ledger_has_each_order_once_wherever_its_process_dies(script, tmp_path):
    script.write_text(script.read_text() + RUN)
    orders = []

    def run(when, method):
        """Add orders, run, and return the ledger."""
        new = [(id, f"c{id % 7}", id % 5) for id in range(len(orders) + 1, len(orders) + 1501)]
        orders.extend(new)
        with closing(sqlite3.connect(tmp_path / "shop.db")) as shop, shop:
            shop.execute("CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, customer, cents)")
            shop.executemany("INSERT INTO orders VALUES (?, ?, ?)", new)
        ended = subprocess.run([sys.executable, script, when, method], cwd=tmp_path, capture_output=True, text=True)
        assert ended.returncode == (0 if when == "never" else KILLED), ended.stderr
        with closing(sqlite3.connect(tmp_path / "ledger.db")) as ledger:
            return ledger.execute("SELECT * FROM ledger ORDER BY id").fetchall()

    def paid(runs):
        return [order for order in orders[: 1500 * runs] if order[2] > 0]

    assert run("after", "write") == []
    assert run("after", "prepare") == []
    assert run("before", "commit") == []
    assert run("after", "commit") == paid(3)  # The one that was owed.
    assert run("after", "abort") == paid(3)  # It has been repeated.
    assert run("never", "commit") == paid(6)
