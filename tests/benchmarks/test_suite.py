"""Keeps the benchmarks from rotting. No test here looks at a time."""

import dataclasses
import subprocess
import sys
from decimal import Decimal

import pyarrow as pa
import pytest

from benchmarks import __main__ as command
from benchmarks.suite import figures, files, processes, report
from benchmarks.suite.answers import answer_of, check
from benchmarks.suite.bench import RATE, Bench, rates
from benchmarks.suite.bids import Bids
from benchmarks.suite.engines import OURS
from benchmarks.suite.environments import ROOT
from benchmarks.suite.figures import Figure
from benchmarks.suite.formats import AccessLog, Orders
from benchmarks.suite.processes import Cost

ROWS = {"window_start": [0, 0, 10_000], "auction": [1, 2, 1], "bids": [3, 4, 5]}


@pytest.mark.slow
def test_our_side_runs_at_a_tiny_size_and_saves_nothing(tmp_path):
    results = tmp_path / "results.json"
    flags = "--alone", "--scale=0.002", "--rounds=1", "--queries=2", f"--results={results}"
    words = [sys.executable, "-m", "benchmarks", "file", "nexmark", "sql", "changes", *flags]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| Reference job, from a file |" in done.stdout and "| q2 |" in done.stdout
    assert "| The same with tables ten times as large |" in done.stdout
    assert "| Nexmark from SQL, geometric mean of 1 queries |" in done.stdout
    assert not results.exists()


@pytest.mark.slow
@pytest.mark.parametrize(("job", "records"), [("nested", Orders(3000)), ("log", AccessLog(3000))])
def test_a_ready_made_job_is_checked_against_duckdbs_query(tmp_path, job, records):
    bench = Bench(tmp_path, tmp_path, peers=[], queries=[])
    case = bench.case(OURS, records, job)
    assert sum(rows for rows, _ in case.answer.values()) > 10
    bench.run(case)


@pytest.mark.slow
def test_a_run_with_another_answer_stops_the_benchmark(tmp_path):
    bench = Bench(tmp_path, tmp_path, peers=[], queries=[])
    case = bench.case(OURS, Bids(2000, shuffled=True))
    other = bench.case(OURS, Bids(2001, shuffled=True))
    with pytest.raises(RuntimeError, match=r"streamgpu.*wrong answer"):
        bench.run(dataclasses.replace(case, answer=other.answer))


def test_a_row_that_fails_costs_no_other_row(monkeypatch, capsys):
    monkeypatch.setattr(files, "file", lambda bench: check("peer", {}, {0: (1, 1)}))
    monkeypatch.setattr(files, "keys", lambda bench: [Figure("Many keys", RATE, [1])])
    monkeypatch.setattr(command.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["benchmarks", "file", "keys", "--alone", "--scale=0.1"])
    with pytest.raises(SystemExit, match=r"rows failed.*: file$"):
        command.main()
    printed = capsys.readouterr()
    assert "peer gave a wrong answer" in printed.err and "| Many keys |" in printed.out


def test_an_engine_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(processes, "_TASK_SECONDS", 0.1)
    with pytest.raises(RuntimeError, match="without finishing"):
        processes.run([sys.executable, "-c", "input()"])


def test_an_answer_ignores_order_and_types():
    table = pa.table(ROWS)
    timed = table.set_column(0, "window_start", table[0].cast(pa.timestamp("ms")).cast(pa.timestamp("us", "UTC")))
    assert answer_of(timed.take([2, 0, 1]).select(["bids", "auction", "window_start"])) == answer_of(table)


@pytest.mark.parametrize(
    "wrong",
    [
        pa.table(ROWS | {"bids": [4, 3, 5]}),
        pa.table(ROWS | {"bids": [3, None, 5]}),
        pa.table(ROWS).slice(1),
        pa.table(ROWS).slice(0, 2),
        pa.table(ROWS).take([0, 1, 2, 2]),
    ],
)
def test_a_changed_lost_or_repeated_row_is_noticed(wrong):
    with pytest.raises(RuntimeError, match="wrong answer"):
        check("peer", answer_of(wrong), answer_of(pa.table(ROWS)))


@pytest.mark.parametrize("values", [["gold", "basic"], [Decimal("1.01"), Decimal("1.02")], [0.05, 0.05005]])
def test_another_text_or_fraction_is_noticed(values):
    assert answer_of(pa.table({"x": values[:1]})) != answer_of(pa.table({"x": values[1:]}))


def test_only_windows_that_no_watermark_closed_may_be_missing():
    expected, found = answer_of(pa.table(ROWS)), answer_of(pa.table(ROWS).slice(0, 2))
    check("peer", found, expected, open_until_ms=21_000)
    with pytest.raises(RuntimeError, match="window 10000"):
        check("peer", found, expected, open_until_ms=25_000)


def test_rates_leave_start_up_out():
    found = rates(OURS, 8_000_000, [Cost(9, 11), Cost(9, 10), Cost(9, 50)], [Cost(10, 13), Cost(11, 15)])
    assert (found.per_cpu_second, found.per_second) == ([4, 2], [8, 4])


@pytest.mark.slow
def test_the_page_is_written_from_the_latest_saved_figures(tmp_path):
    results, page = tmp_path / "results.json", tmp_path / "benchmarks.md"
    page.write_text((ROOT / "docs" / "benchmarks.md").read_text() + "The end.\n")
    (tmp_path / "joins.md").write_text("# Joins\n\n## Figures\n")
    for figure in (
        Figure("Files", RATE, [1], "DuckDB 1.0", [1], 3),
        Figure("Files", RATE, [5, 6, 90], "DuckDB 2.0", [3], 3),
        Figure("Memory", "MB", [100], "Flink 2", [500], 0.25, at_most=True),
        Figure("q0", RATE, [2], "Flink 2", [1], 1, row="nexmark"),
        Figure("q1", RATE, [32], "Flink 2", [1], 1, row="nexmark"),
    ):
        figures.save(results, figure)
        report.write(page, figures.load(results))
    text = page.read_text().replace("\N{MULTIPLICATION SIGN}", "x")
    assert "DuckDB 1.0" not in text and text.endswith("The end.\n")
    assert "| 6.00 | DuckDB 2.0 | 3.00 | 2.00x | at least 3x | **missed** |" in text
    assert "| 0.200x | at most 0.25x | met |" in text
    assert f"only 2 of 22 queries | {RATE} | 8.00 | Flink 2 | 1.00 | 8.00x | at least 12x | **missed** |" in text
    assert "worst query (q0)" in text and "[Joins](joins.md#figures)" in text
    assert "Files: DuckDB 2.0" in page.with_suffix(".svg").read_text()
