"""MATCH_RECOGNIZE, and the corners of OVER in which engines differ, give the rows that real Flink gave.

flink_matches.json has a digest of Flink's rows for each of `QUERIES`. After changing those, run
`python -m tests.sql.test_match_recognize`, which asks the benchmarks' Flink again.
"""

import hashlib
import json
import random
import subprocess
import tempfile
from pathlib import Path

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import MemorySink, MemorySpout
from streamgpu.testing import Harness
from tests.harness import Pushed, rows

RECORDED = Path(__file__).with_name("flink_matches.json")
SCHEMA = pa.schema({"id": pa.int64(), "k": pa.string(), "x": pa.int64(), "t": pa.timestamp("ms")})
TIE_MS = 20_000
GREEDY, CHOICES = ("*", "+", "{2,}", "{1,3}", "{0,2}", "{1,2}"), ("?", "*?", "+?", "{2,}?", "{1,3}?")


def events():
    """Nulls end each key, so that no partial match outlasts the input. `tied` has the same rows at coarser times."""
    rng, table, seconds = random.Random(0), [], 0
    for id in range(400):
        seconds += rng.choice([1, 1, 2, 7])
        x = None if id >= 392 or rng.random() < 0.05 else rng.randrange(10)
        table.append({"id": id, "k": "ab"[id % 2 if id >= 392 else rng.randrange(2)], "x": x, "t": 1000 * seconds})
    return table


def shown(values):
    return " || ' ' || ".join(f"COALESCE(CAST({value} AS STRING), '-')" for value in values) + " AS shown"


def over(*calls, frame="", table="e"):
    listed = shown(["id", *(f"{call} OVER w" for call in calls)])
    return f"SELECT {listed} FROM {table} WINDOW w AS (PARTITION BY k ORDER BY t {frame})"


def query(pattern, define, measures, after="", within="", order="t"):
    listed = ", ".join(f"{measure} AS m{place}" for place, measure in enumerate(measures))
    columns = shown(["k", *(f"m{place}" for place in range(len(measures)))])
    return (
        f"SELECT {columns} FROM e MATCH_RECOGNIZE (PARTITION BY k ORDER BY {order} "
        f"MEASURES {listed} {after and 'AFTER MATCH SKIP '}{after} PATTERN ({pattern}) "
        f"{within and f'WITHIN INTERVAL {within!r} SECOND'} DEFINE {define})"
    )


def random_query(seed):
    """A pattern with a choice has no other quantifier, since Flink gives any one of the ways that start at one row."""
    rng = random.Random(seed)
    names, parts, signs = "ABCD"[: rng.randint(2, 4)], [], [rng.choice("<>")]
    chooser = rng.choice([None, rng.choice(names[:-1])])
    for name in names[:-1]:
        follows_greedy = bool(parts) and parts[-1][1:] in GREEDY
        greedy = [each for each in GREEDY if not (follows_greedy and each in ("*", "{0,2}"))]  # Flink refuses those.
        parts.append(name + rng.choice(CHOICES if name == chooser else ["", "{2}", *([] if chooser else greedy)]))
        is_greedy = parts[-1][1:] in GREEDY  # The next row must fail its condition.
        signs.append("<>".replace(signs[-1], "") if is_greedy else rng.choice("<>"))
    parts.append(names[-1] + rng.choice(["", "", "{2}", "+?"]))
    define = ", ".join(
        f"{name} AS {name}.x {sign} {rng.randint(3, 6)}" for name, sign in zip(names, signs, strict=True)
    )
    measures = [f"{end}({name}.id)" for name in names for end in ("FIRST", "LAST")]
    skips = ["", "PAST LAST ROW", "TO NEXT ROW", *[f"TO LAST {names[-1]}"] * (parts[0] in ("A", "A+", "A{2}"))]
    within = rng.choice(["", "9", "20"])
    return query(" ".join(parts), define, measures + ["MATCH_ROWTIME()"] * (not within), rng.choice(skips), within)


QUERIES = [
    query(
        "S DOWN+ UP",
        "DOWN AS (LAST(DOWN.x, 1) IS NULL AND DOWN.x < S.x) OR DOWN.x < LAST(DOWN.x, 1), UP AS UP.x > LAST(DOWN.x)",
        ["S.id", "FIRST(DOWN.x, 1)", "LAST(x, 2)", "LAST(DOWN.x * DOWN.id)", "UP.x - S.x", "MATCH_ROWTIME()"],
        "TO UP",
    ),
    query(
        "A+ B",
        "A AS SUM(A.x) < 20 AND AVG(A.x) > 2 AND COUNT(*) < 6",
        ["FIRST(id)", "COUNT(A.x)", "SUM(A.x * 2)", "AVG(A.x)", "MIN(x)", "MAX(B.x)", "COUNT(*)"],
        "PAST LAST ROW",
        "15",
    ),
    query(
        "A B*? C",
        "B AS B.x <= A.x + 3, C AS C.x > A.x + 3",
        ["A.id", "SUM(B.x)", "C.id", "MATCH_ROWTIME()"],
        "TO NEXT ROW",
    ),
    query("A B+? C", "A AS x > 6, C AS C.x = A.x", ["A.id", "C.id"], "TO FIRST B", "30"),
    query("A B", "B AS B.x > A.x", ["A.id", "B.id"], order="t, x DESC, id").replace("FROM e", "FROM tied"),
    *map(random_query, range(32)),
    over("SUM(x)", "FIRST_VALUE(x)", "LAST_VALUE(x)", "AVG(x)", frame="ROWS BETWEEN 2 PRECEDING AND CURRENT ROW"),
    over("LAG(x)", "LAG(id, 2, CAST(77 AS BIGINT))", "COUNT(DISTINCT x)"),
    over("COUNT(*)", "MAX(x)", frame="RANGE BETWEEN INTERVAL '20' SECOND PRECEDING AND CURRENT ROW", table="tied"),
    over("SUM(x)", table="tied"),
]


def digest(lines):
    return [len(lines), hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()[:16]]


def ours(text, table=None, **options):
    topology = sg.Topology("sql")
    tied = [row | {"t": (row["t"] // TIE_MS + 1) * TIE_MS} for row in events()]  # Flink's OVER drops time 0.
    name, table = ("tied", tied) if "FROM tied" in text else ("e", table or events())
    spout = MemorySpout(pa.Table.from_pylist(table, SCHEMA), batch_rows=50)
    topology.spout(name, spout, **{"event_time": "t", "max_delay": "0s"} | options)
    return topology.sql(text).collect(threads=1)


def ask_flink(queries):
    """Return each query's rows, from one job."""
    from benchmarks.jobs.flink.scripts import SETTINGS
    from benchmarks.suite.engines import FLINK

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "e.json").write_text("".join(json.dumps(row).replace('"t"', '"ms"') + "\n" for row in events()))
        union = " UNION ALL ".join(
            f"SELECT {place} AS place, shown FROM ({text})" for place, text in enumerate(queries)
        )
        statements = [
            *(f"SET {name}={value}" for name, value in (SETTINGS | {"parallelism.default": 1}).items()),
            "SET taskmanager.memory.network.min=256m; SET taskmanager.memory.network.max=256m",
            *(
                f"CREATE TABLE {name} (id BIGINT, k STRING, x BIGINT, ms BIGINT, "
                f"t AS CAST(TO_TIMESTAMP_LTZ({time}, 3) AS TIMESTAMP(3)), "
                "WATERMARK FOR t AS t - INTERVAL '1' SECOND) "
                f"WITH ('connector' = 'filesystem', 'path' = '{folder}/e.json', 'format' = 'json')"
                for name, time in [("e", "ms"), ("tied", f"ms - MOD(ms, {TIE_MS}) + {TIE_MS}")]
            ),
            f"CREATE TABLE results WITH ('connector' = 'tally', 'path' = '{folder}/rows.tsv') AS {union}",
        ]
        subprocess.run([*FLINK.program(), "; ".join(statements)], check=True)
        lines = [line.split("\t") for line in Path(folder, "rows.tsv").read_text().splitlines()]
    return [[text for _, place, text in lines if int(place) == wanted] for wanted in range(len(queries))]


@pytest.mark.slow
def test_each_query_gives_the_rows_that_flink_gave():
    recorded = json.loads(RECORDED.read_text())
    assert len(recorded) == len(QUERIES) and sum(count > 0 for count, _ in recorded) > 30
    assert [
        text
        for text, theirs in zip(QUERIES, recorded, strict=True)
        if digest(ours(text)["shown"].to_pylist()) != theirs
    ] == []


def table_of(*triples):
    return [{"id": id, "k": k, "x": x, "t": 1000 * seconds} for id, (k, x, seconds) in enumerate(triples)]


def test_an_absence_has_the_time_of_its_deadline_and_a_window_can_follow():
    text = """
        WITH unpaid AS (
            SELECT * FROM e MATCH_RECOGNIZE (
                PARTITION BY k ORDER BY t MEASURES ordered.id AS id, MATCH_ROWTIME() AS due
                PATTERN (ordered NOT paid) WITHIN INTERVAL '10' MINUTE
                DEFINE ordered AS x > 0, paid AS x = -ordered.x))
        SELECT window_start, MIN(id), MAX(due) FROM TUMBLE(TABLE unpaid, DESCRIPTOR(due), INTERVAL '1' MINUTE)
        GROUP BY window_start, window_end"""
    table = table_of(("a", 5, 0), ("a", 7, 70), ("b", 5, 130), ("a", -5, 599), ("b", -5, 730), ("c", 0, 9999))
    assert sorted(rows(ours(text, table))) == [(660_000, 1, 670_000), (720_000, 2, 730_000)]


def test_order_by_orders_rows_of_one_time_and_a_table_with_no_time():
    text = """SELECT * FROM e MATCH_RECOGNIZE (ORDER BY {} MEASURES LISTAGG(CAST(id AS STRING)) AS ids, COUNT(B.*) AS n
              AFTER MATCH SKIP PAST LAST ROW PATTERN (A B+) DEFINE B AS B.id <> PREV(B.id))"""
    table = table_of(("a", 1, 0), ("a", None, 0), ("a", 3, 0), ("a", 9, 1), ("a", 9, 1))
    assert rows(ours(text.format("t, x DESC"), table)) == [("2,0,1,3,4", 4)]
    assert rows(ours(text.format("x, id DESC"), table, event_time=None, max_delay=None)) == [("1,0,2,4,3", 4)]


def test_processing_time_goes_by_the_clock_and_through_a_restore():
    def topology():
        topology = sg.Topology("clock")
        topology.spout("e", Pushed(SCHEMA))
        topology.sql("""
            SELECT * FROM (SELECT *, PROCTIME() AS p FROM e) MATCH_RECOGNIZE (
                PARTITION BY k ORDER BY p MEASURES A.id AS id
                PATTERN (A NOT B) WITHIN INTERVAL '1' MINUTE DEFINE A AS x = 1, B AS x = 2)""").sink(
            "out", MemorySink()
        )
        return topology

    job = Harness(topology(), device="cpu")
    job.push("e", table_of(("a", 1, 9), ("b", 1, 0), ("c", 1, 5)))
    job.advance("30s")
    job.checkpoint()
    job.crash()
    job.restore(topology())
    job.push("e", table_of(("a", 2, 0)))
    job.advance("20s")
    assert rows(job.output("out")) == []
    job.advance("20s")
    job.push("e", table_of(("b", 2, 0)))
    assert sorted(rows(job.output("out"))) == [("b", 1), ("c", 2)]


@pytest.mark.parametrize(
    ("clauses", "message", "at"),
    [
        ("ORDER BY id PATTERN (A)", "must start with a time attribute, ascending. It is t here", "id PATTERN"),
        ("ORDER BY t ALL ROWS PER MATCH PATTERN (A)", "ALL ROWS PER MATCH is not supported", "ALL"),
        ("ORDER BY t PATTERN (A | B)", "Alternatives", "| B"),
        ("ORDER BY t PATTERN ( PERMUTE(A, B))", "PERMUTE is not supported", "PERMUTE"),
        ("ORDER BY t AFTER MATCH SKIP TO FIRST A PATTERN (A B)", "the same match for ever", "SKIP"),
        ("ORDER BY t PATTERN (A B) SUBSET U = (A, B)", "SUBSET in MATCH RECOGNIZE is not supported", "U ="),
        ("ORDER BY t PATTERN (up) DEFINE upp AS x > 0", 'no variable "upp". Did you mean "up"', "upp"),
        ("ORDER BY t PATTERN (A) DEFINE A AS A.idd > 0", 'no column "idd". Did you mean "id"', "idd"),
        ("ORDER BY t PATTERN (A) DEFINE A AS x > PREV(x)", "may come before the match, is not supported", "PREV"),
        ("ORDER BY t MEASURES CLASSIFIER() AS c PATTERN (A)", "CLASSIFIER is not supported", "CLASSIFIER"),
        ("ORDER BY t MEASURES SUM(A.x * B.x) AS c PATTERN (A B)", "must name the same variable", "SUM"),
        ("ORDER BY t MEASURES SUM(LAST(x)) AS c PATTERN (A B)", "LAST cannot be inside", "LAST"),
        ("ORDER BY t PATTERN (A B) WITHIN INTERVAL '0' DAY", "must be more than zero", "'0'"),
    ],
)
def test_a_mistake_is_shown_with_a_caret(clauses, message, at):
    with pytest.raises(sg.TopologyError, match=message) as caught:
        ours(f"SELECT * FROM e MATCH_RECOGNIZE (PARTITION BY k\n{clauses})")
    line, caret = str(caught.value).splitlines()[2:4]
    assert line[caret.index("^") :].startswith(at)


if __name__ == "__main__":
    RECORDED.write_text(json.dumps(list(map(digest, ask_flink(QUERIES)))) + "\n")
