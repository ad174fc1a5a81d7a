"""`streamgpu sql`."""

import json
import os
import pty
import select
import signal
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pytest
from typer.testing import CliRunner

import streamgpu as sg
from streamgpu.cli import results
from streamgpu.cli.main import app
from tests.cli.test_commands import COMMAND, ENVIRONMENT
from tests.harness import PATIENCE_SECONDS
from tests.scripts.support import files, own_folder, read_lines, write_lines  # noqa: F401

pytestmark = pytest.mark.slow


def shell(*words, input=None):
    return CliRunner().invoke(app, ["sql", "--device", "cpu", *words], input=input, catch_exceptions=False)


@pytest.fixture(autouse=True)
def orders(own_folder):  # noqa: F811
    Path("orders-2024.csv").write_text("shop,price\nnorth,5\nsouth,70\nnorth,6\n,1\n")


def test_a_file_is_a_table_by_an_argument_or_by_its_path():
    query = "SELECT shop, SUM(price) AS total FROM {} GROUP BY shop ORDER BY total DESC"
    for arguments, name in ([], "'orders-2024.csv'"), (["orders-2024.csv"], "orders_2024"), (["o=orders*.csv"], "o"):
        assert shell(*arguments, "-e", query.format(name)).stdout.splitlines() == [
            *("shop   total", "-----  -----", "south     70", "north     11", "NULL       1", "3 rows.")
        ]


def test_statements_come_from_standard_input_and_definitions_from_a_script():
    Path("tables.sql").write_text(f"""CREATE TABLE copy (shop STRING) {files("copy")};
        CREATE VIEW large AS SELECT shop FROM o WHERE price > 5; INSERT INTO copy VALUES ('not run')""")
    statements = """BEGIN STATEMENT SET; INSERT INTO copy SELECT * FROM large; INSERT INTO copy VALUES ('more'); END;
        SHOW VIEWS; DESCRIBE o; SELECT COUNT(*) AS n FROM copy; EXPLAIN SELECT * FROM large"""
    said = shell("tables.sql", "o=orders-2024.csv", "--format", "json", input=statements).stdout
    assert sorted(row["shop"] for row in read_lines("copy")) == ["more", "north", "south"]
    assert [json.loads(line) for line in said.splitlines() if line.startswith("{")] == [
        {"name": "large"},
        {"name": "shop", "type": "STRING", "notes": ""},
        {"name": "price", "type": "BIGINT", "notes": ""},
        {"n": 3},
    ]
    assert "keep price > 5" in said


def test_an_insert_leaves_alone_the_checkpoints_of_a_script_that_gave_definitions():
    Path("job.sql").write_text(f"""SET 'execution.checkpointing.dir' = 'state'; SET 'pipeline.name' = 'live';
        CREATE TABLE copy (n INT) {files("copy", sink_if__exists="append")}""")
    done = shell("job.sql", "-e", "INSERT INTO copy VALUES (1); INSERT INTO copy VALUES (1)")
    assert (read_lines("copy"), Path("state").exists(), "live" in done.output) == ([{"n": 1}] * 2, False, False)


def test_a_mistake_ends_a_run_that_is_not_interactive():
    done = shell("o=orders-2024.csv", "-e", "CREATE VIEW v AS SELECT prize FROM o; SHOW TABLES")
    assert (done.exit_code, 'Did you mean "price"' in done.stderr, done.stdout) == (2, True, "")
    assert "no file or folder absent.csv" in shell("absent.csv", "-e", "").stderr


def test_a_result_keeps_only_the_rows_that_it_shows_or_else_has_a_limit(monkeypatch):
    schema = pa.schema({"n": pa.int64()})
    for is_bounded, kept in (True, [0, 1]), (False, [999_998, 999_999]):
        view = results.ResultView(schema, False, is_bounded, [], 2)
        for batch in pa.table({"n": range(10**6)}).to_batches(50_000):
            view.add(batch)
        assert (view.current()[0]["n"].to_pylist(), view.current()[1]) == (kept, 10**6)
    monkeypatch.setattr(results, "MOST_BYTES", 1 << 20)
    changes = pa.record_batch({"n": range(200_000), "_op": ["insert"] * 200_000})
    with pytest.raises(sg.StateLimitError, match="too large to show"):
        results.ResultView(changes.schema, True, False, [], 2).add(changes)


class Terminal:
    def __init__(self):
        self._ours, theirs = pty.openpty()
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process = subprocess.Popen([*COMMAND, "sql", "--device", "cpu"], env=ENVIRONMENT, **ends)
        os.close(theirs)
        self.screen, self._seen = b"", 0

    def type(self, text):
        os.write(self._ours, text.encode())

    def wait_for(self, text):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (at := self.screen.find(text.encode(), self._seen)) < 0:
            assert select.select([self._ours], [], [], max(deadline - time.monotonic(), 0))[0], self.screen[-2000:]
            assert time.monotonic() < deadline, self.screen[-2000:]
            self.screen += os.read(self._ours, 1 << 16)
        self._seen = at + len(text)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)


def test_a_live_view_follows_a_file_and_shows_its_values_as_text():
    odd = "[bold]\x1b]0;title\x07"
    write_lines("visits.jsonl", {"page": odd}, {"page": "home"})
    with closing(Terminal()) as terminal:
        terminal.wait_for("sql> ")
        terminal.type(f"CREATE TABLE v (page STRING) {files('visits.jsonl', source_monitor__interval='1s')};\n")
        terminal.wait_for("sql> ")
        terminal.type("SELECT nothing FROM v;\n")
        terminal.wait_for('There is no column "nothing"')
        terminal.wait_for("sql> ")
        terminal.type("SELECT page || ';' AS page,\n")
        terminal.wait_for("  -> ")
        terminal.type("COUNT(*) * 1001 AS n FROM v GROUP BY page;\n")
        terminal.wait_for(r"[bold]\x1b]0;title\x07;  1001")
        write_lines("visits.jsonl", {"page": "home"})
        terminal.wait_for("2002")
        terminal.process.send_signal(signal.SIGINT)
        terminal.wait_for("2 rows. The query was stopped.")
        terminal.wait_for("sql> ")
        terminal.type("quit\n")
        assert (terminal.process.wait(PATIENCE_SECONDS), b"\x1b]0;" in terminal.screen) == (0, False)
