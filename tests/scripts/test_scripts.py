"""Scripts on files: their statements, their state, their mistakes and the commands that take them."""

import json
import re
import subprocess
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import streamgpu as sg
from streamgpu.cli.main import app
from streamgpu.core import masking
from streamgpu.core.options import RunOptions
from streamgpu.state.rows.weights import rows_left
from tests.cli.test_commands import COMMAND, ENVIRONMENT
from tests.cli.test_conventions import address
from tests.harness import wait_until
from tests.scripts.support import files, load, own_folder, read_lines, run, write_lines  # noqa: F401
from tests.web.support import eventually

ROOT = Path(__file__).parents[2]
BIDS = f"""CREATE TABLE bids (
    auction BIGINT, price BIGINT, ts BIGINT COMMENT 'epoch milliseconds',
    t AS TO_TIMESTAMP_LTZ(ts, 3), WATERMARK FOR t AS t - INTERVAL '2' SECOND
) {files("bids.jsonl")};
"""
ROWS = [(1, 120, 1000), (2, 150, 4000), (1, 50, 5000), (1, 300, 9000), (1, 300, 12_000)]
SECRET = "hunter2-'; DROP TABLE bids; --"


def write_bids(rows=ROWS):
    write_lines("bids.jsonl", *(dict(zip(("auction", "price", "ts"), row, strict=True)) for row in rows))


def command(*words):
    return CliRunner().invoke(app, list(words), catch_exceptions=False)


@pytest.mark.slow
def test_the_readmes_script_runs(capsys):
    write_bids()
    [script] = re.findall(r"^```sql\n(.*?)^```", (ROOT / "README.md").read_text(), re.S | re.M)
    run(script)
    found = [
        (row["auction"], row["bids"], row["total"]) for row in map(json.loads, capsys.readouterr().out.splitlines())
    ]
    assert sorted(found) == [(1, 1, 300), (1, 2, 420), (2, 1, 150)]


@pytest.mark.slow
def test_a_statement_set_shares_a_spout_and_a_view():
    write_bids()
    script = f"""{BIDS}
    DROP VIEW IF EXISTS high;
    CREATE TEMPORARY VIEW high (id, amount, t) AS SELECT auction, price, t FROM bids WHERE price >= CAST(:least AS INT);
    CREATE TABLE totals (start TIMESTAMP(3), id INT NOT NULL, total DECIMAL(9, 2), note STRING)
        {files("${out}/totals")};
    CREATE TABLE copies {files("copies", "parquet")} AS SELECT id, amount FROM high;
    EXECUTE STATEMENT SET BEGIN
        INSERT INTO totals (id, start, total) SELECT id, window_start, SUM(amount)
        FROM TUMBLE(TABLE high, DESCRIPTOR(t), INTERVAL '10' SECOND) GROUP BY window_start, window_end, id;
        INSERT INTO totals VALUES (TIMESTAMP '2024-02-29 12:00:00', 0, 0.5, 'a;b');  -- A comment; with a ' in it.
    END;
    DROP TABLE bids"""
    assert run(script, "least=100", "out=made").rows_read == len(ROWS) + 1
    assert sorted(tuple(row.values()) for row in read_lines("made/totals")) == [
        ("1970-01-01 00:00:00.000", 1, 420, None),
        ("1970-01-01 00:00:00.000", 2, 150, None),
        ("1970-01-01 00:00:10.000", 1, 300, None),
        ("2024-02-29 12:00:00.000", 0, 0.5, "a;b"),
    ]
    assert pq.read_table("copies").to_pydict() == {"id": [1, 2, 1, 1], "amount": [120, 150, 300, 300]}


@pytest.mark.slow
@pytest.mark.parametrize("format", ["json", "csv", "parquet"])
def test_a_table_reads_back_what_was_inserted(format, capsys):
    nested = format != "csv"
    table = f"""CREATE TABLE kept (n INT, s STRING, t TIMESTAMP_LTZ(3), d DATE, m DECIMAL(5, 2)
        {", r ROW<tags MAP<STRING, INT>, at ARRAY<TIMESTAMP(0)>>" * nested})
        {files(Path("kept").absolute().as_uri(), format)};"""
    row = ", ROW(MAP['a', 1, 'b', n], ARRAY[TIMESTAMP '2024-01-01 00:00:01'])" * nested
    run(f"""{table} INSERT INTO kept SELECT n, s, TO_TIMESTAMP_LTZ(n, 3), DATE '2024-02-29', 1.5 {row}
        FROM (VALUES (1, 'NA'), (2, ''), (NULL, 'a,"b"'), (4, NULL)) AS v(n, s)""")
    run(f"{table} SELECT n, s, EXTRACT(MILLISECOND FROM t), d, m FROM kept")
    found = [list(json.loads(line).values()) for line in capsys.readouterr().out.splitlines()]
    assert found == [[n, s, n, "2024-02-29", 1.5] for n, s in [(1, "NA"), (2, ""), (None, 'a,"b"'), (4, None)]]
    if format == "json":  # As Flink writes them.
        first = read_lines("kept")[0]
        assert first["t"] == "1970-01-01 00:00:00.001Z"
        assert first["r"] == {"tags": {"a": 1, "b": 1}, "at": ["2024-01-01 00:00:01"]}


@pytest.mark.slow
def test_a_lookup_table_a_copied_definition_and_a_users_function(capsys):
    write_bids(ROWS[:2])
    Path("names.csv").write_text("id;name\n1;lamp\n")
    Path("shop_functions.py").write_text(
        "import streamgpu as sg\n@sg.udf\ndef fee(price: int) -> int:\n    return price // 10\n"
    )
    run(f"""{BIDS}
    CREATE TABLE arriving (now AS PROCTIME()) LIKE bids (EXCLUDING WATERMARKS);
    CREATE TABLE names (id BIGINT, name STRING)
        {files("names.csv", "csv", csv_field__delimiter=";", csv_header="true")};
    CREATE TEMPORARY SYSTEM FUNCTION commission AS 'shop_functions.fee' LANGUAGE PYTHON;
    SELECT name, commission(price) AS fee
    FROM arriving a LEFT JOIN names FOR SYSTEM_TIME AS OF a.now ON auction = id""")
    found = sorted(capsys.readouterr().out.splitlines())
    assert found == ['{"name":"lamp","fee":12}', '{"name":null,"fee":15}']


@pytest.mark.slow
def test_a_bad_record_stops_the_job_unless_the_table_says_where_it_goes():
    write_lines("n.jsonl", {"n": 1}, "{", {"n": None})

    def script(column="n INT", **more):
        return f"""CREATE TABLE a (n INT) {files("n.jsonl", **more)};
        CREATE TABLE b ({column}) WITH ('connector' = 'blackhole'); INSERT INTO b SELECT * FROM a"""

    with pytest.raises(sg.DataError, match=r"n\.jsonl:2"):
        run(script())
    report = run(script(json_ignore__parse__errors="true"))
    assert (report.rows_read, report.rows_rejected) == (3, 1)
    run(script(scan_rejected_path="bad"))
    assert [row["payload"] for row in read_lines("bad")] == ["{"]
    with pytest.raises(sg.DataError, match="NOT NULL"):
        run(script("n INT NOT NULL", json_ignore__parse__errors="true"))


@pytest.mark.slow
def test_an_edit_to_one_query_keeps_the_state_of_the_others():
    other = "CREATE TABLE other WITH ('connector' = 'blackhole') AS SELECT * FROM totals;"

    def script(first, middle="", last=""):
        return f"""{BIDS}
        CREATE VIEW totals AS SELECT auction, SUM(price) AS total FROM bids GROUP BY auction;
        CREATE TABLE edited {files("edited", "parquet")} AS {first};
        {middle}
        CREATE TABLE counts {files("counts", "parquet")} AS SELECT auction, COUNT(*) AS bids FROM bids GROUP BY auction;
        CREATE TABLE large {files("large", "parquet")} AS SELECT * FROM totals WHERE total > 200;
        {last}"""

    def current(folder):
        return sorted(tuple(row.values()) for row in rows_left(pq.read_table(folder)).to_pylist())

    write_bids()
    run(script("SELECT auction FROM bids", last=other), checkpoint="state", at_end="suspend")
    write_bids([(2, 100, 13_000)])
    # It gains two steps of the others' kind, ahead of them, and another query is now the first to read the view.
    edited = script("SELECT MAX(n) FROM (SELECT COUNT(*) AS n FROM bids GROUP BY price)", other)
    load(edited)
    check = command("checkpoints", "check", "job.sql", "state", "--json")
    outcomes = {step["name"]: step["outcome"] for step in json.loads(check.stdout)["steps"]}
    assert [outcomes[f"{name}-aggregate-1"] for name in ("counts", "totals", "edited")] == [
        "keep",
        "keep",
        "empty",
    ]
    assert run(edited, checkpoint="state", at_end="suspend").rows_read == 1
    assert (current("counts"), current("large")) == ([(1, 4), (2, 2)], [(1, 770), (2, 250)])
    assert sg.read_state("state", "counts-aggregate-1").num_rows == 2


@pytest.mark.slow
def test_a_view_reads_a_table_as_it_is_defined_at_each_query(capsys):
    write_lines("a.jsonl", {"n": "1"})
    write_lines("b.jsonl", {"n": 2})
    run(f"""CREATE TABLE t (n INT) {files("a.jsonl")}; CREATE VIEW v AS SELECT n FROM t WHERE NOW() > '2000-01-01';
    SELECT * FROM v; DROP TABLE t; CREATE TABLE t (n INT) {files("b.jsonl")}; SELECT * FROM v""")
    assert sorted(capsys.readouterr().out.split()) == ['{"n":1}', '{"n":2}']


def test_settings_reach_the_topology_and_the_run_but_a_flag_comes_first():
    topology = load(f"""SET 'pipeline.name' = 'auctions'; SET parallelism.default = 3;
    SET 'execution.checkpointing.interval' = '2 min'; SET 'execution.checkpointing.dir' = 'file:///state';
    SET 'table.exec.mini-batch.enabled' = 'true'; SET 'streamgpu.memory-limit' = '1 gb';
    {BIDS} SELECT * FROM bids; SET 'table.local-time-zone' = 'Asia/Tokyo'""")
    own, given = topology._completed(RunOptions()), topology._completed(RunOptions(threads=1, checkpoint="here"))
    assert (topology.name, topology._graph.memory_limit_bytes) == ("auctions", 1 << 30)
    assert (own.threads, own.checkpoint, own.interval_us) == (3, "file:///state", 120_000_000)
    assert (given.threads, given.checkpoint, given.interval_us) == (1, "here", 120_000_000)
    assert topology._graph.nodes[-1].inputs[0].source.schema.field("t").type.tz == "Asia/Tokyo"


KAFKA = "'connector' = 'kafka', 'topic' = 't', 'properties.bootstrap.servers' = 'localhost:1', 'format' = 'json'"
JDBC = "'connector' = 'jdbc', 'url' = 'jdbc:postgresql://localhost:1/db', 'table-name' = 't'"
PRINT = "WITH ('connector' = 'print')"
COUNTS = "INSERT INTO t SELECT COUNT(*) FROM bids"


@pytest.mark.parametrize(
    ("script", "message", "marked"),
    [
        ("CREATE TABLE t (n INT) WITH ('connector' = 'kafak')", 'Did you mean "kafka"?', "'connector'"),
        (
            f"CREATE TABLE t (n INT) WITH ({KAFKA}, 'scan.startup.mod' = '')",
            '"scan.startup.mode"?',
            "'scan.startup.mod'",
        ),
        (f"CREATE TABLE t (n INT) WITH ({KAFKA}, 'csv.header' = 'true')", "has no option 'csv.header'", "'csv.header'"),
        (f"CREATE TABLE t (n INT) WITH ({KAFKA}, 'topic-pattern' = '')", "is not supported. Make a", "'topic-pattern'"),
        (f"CREATE TABLE t (n INT PRIMARY KEY) WITH ({KAFKA}); SELECT * FROM t", "Use 'upsert-kafka'", "t"),
        (f"CREATE TABLE t (n INT METADATA FROM 'ofset') WITH ({KAFKA})", 'Did you mean "offset"?', "'ofset'"),
        (
            f"CREATE TABLE t (n BIGINT, `offset` BIGINT METADATA) WITH ({KAFKA}); INSERT INTO t SELECT 1, 2",
            "VIRTUAL",
            "`offset`",
        ),
        (f"CREATE TABLE t (n INT) WITH ({JDBC}, 'scan.partition.num' = '2')", "One query", "'scan.partition.num'"),
        (f"CREATE TABLE t (n INT) WITH ({JDBC}, 'password' = 'a long secret');SELECT nope", "no column", "nope"),
        (f"CREATE TABLE t (r ROW<b ARRAY<BYTES>>) WITH ({KAFKA}); SELECT * FROM t", "BYTES in the format", "t"),
        (f"CREATE TABLE t {files('out', 'csv')} AS SELECT x'61' AS b", "BYTES in the format 'csv'", "t"),
        ("SET 'execution.checkpointing.dirr' = 'state'", '.dir"?', "'execution.checkpointing.dirr'"),
        (
            f"CREATE TABLE t (n INT, d INT) PARTITIONED BY (d) {files('out')}; INSERT OVERWRITE t VALUES (1, 2)",
            "must keep the partitions that get no rows",
            "t",
        ),
        (f"CREATE TABLE t (n BIGINT) WITH ({JDBC}); {COUNTS}", "needs a PRIMARY KEY", "t"),
        (f"CREATE TABLE t (n BIGINT) WITH ({JDBC.replace('postgresql', 'mysql')}); {COUNTS}", "Only Postgres", "'url'"),
        (f"CREATE TABLE t (n INT) {files('${NO_SUCH_PATH}')}; SELECT * FROM t", "NO_SUCH_PATH is not set", "'path'"),
        (f"CREATE TABLE t (n INT, n INT) {PRINT}", 'two columns named "n"', "n"),
        (f"CREATE TABLE t (name INT, PRIMARY KEY (nmae) NOT ENFORCED) {PRINT}", 'Did you mean "name"?', "nmae"),
        (f"CREATE TABLE t (n INT, m AS nn + 1) {PRINT}", 'There is no column "nn"', "nn"),
        (f"CREATE TABLE t (n BIGINT, WATERMARK FOR n AS n) {PRINT}", "A watermark needs a TIMESTAMP", "n"),
        (f"CREATE TABLE t (a TIMESTAMP, b TIMESTAMP, WATERMARK FOR a AS b) {PRINT}", "This kind of watermark", "b"),
        (f"CREATE TABLE t (n INT, m INT) {PRINT}; {COUNTS}", "takes 2 columns (n, m), and the query gives 1", "t"),
        (f"CREATE TABLE t (s STRING) {PRINT}; {COUNTS}", 'Column "s" is STRING', "t"),
        (f"CREATE TABLE bids (n INT) {PRINT}", "is defined already", "bids"),
        ("INSERT INTO bid SELECT 1", 'Did you mean "bids"?', "bid"),
        ("DROP TABLE bids; SELECT * FROM bids", 'There is no table "bids"', "bids"),
        ("CREATE VIEW v AS SELECT prize FROM bids; SELECT * FROM v", 'Did you mean "price"?', "prize"),
        ("SELECT * FROM bids /*+ OPTIONS('path' = 'other') */", "The hint OPTIONS is not supported", "bids"),
        ("SELECT * FROM bids WHERE price > :least", "give --param least=VALUE", "least"),
        ("SELECT * FROM bids; ELSE nothing", "This statement is not supported", "ELSE"),
        ("BEGIN STATEMENT SET; SELECT * FROM bids", "has no END", "BEGIN"),
        ("CREATE CATALOG c WITH ('type' = 'hive')", "This statement is not supported", "CATALOG"),
        ("CREATE FUNCTION f AS 'com.example.F'", "LANGUAGE PYTHON", "'com.example.F'"),
        ("CREATE FUNCTION f AS 'no_such.f' LANGUAGE PYTHON", "no_such cannot be imported", "'no_such.f'"),
        ("SET 'table.exec.state.ttl' = '1 h'", "would depend on the wall clock", "'table.exec.state.ttl'"),
        ("SET 'paralelism.default' = '2'", 'Did you mean "parallelism.default"?', "'paralelism.default'"),
        ("SET 'streamgpu.latency' = 'soon'", "takes a duration", "'streamgpu.latency'"),
    ],
)
def test_a_mistake_is_named_and_marked(script, message, marked):
    with pytest.raises(sg.TopologyError) as caught:
        load(BIDS + script.replace(", '", ",\n'"))
    first, place, line, caret = str(caught.value).splitlines()
    assert message in first
    assert re.fullmatch(r"  job\.sql:\d+:", place)
    assert line[caret.index("^") : len(caret)] == marked


def test_a_script_with_nothing_to_run_and_a_parameter_that_it_lacks_are_refused():
    with pytest.raises(sg.TopologyError, match="nothing to run"):
        load(BIDS)
    with pytest.raises(sg.TopologyError, match=r'no parameter "lest"\. Did you mean "least"'):
        load(f"{BIDS} SELECT :least FROM bids", "least=1", "lest=2")


@pytest.mark.parametrize("written", ["${DB_LOGIN}", SECRET.replace("'", "''")])
def test_a_secret_is_a_value_and_is_in_no_message(written, monkeypatch):
    monkeypatch.setenv("DB_LOGIN", SECRET)
    table = f"CREATE TABLE t (n BIGINT) WITH ({JDBC}, 'password' = '{written}'"
    sink = load(f"{BIDS} {table}); INSERT INTO t SELECT price FROM bids")._graph.nodes[-1].step.sink
    assert sink._options["password"] == SECRET
    shown = [command("explain", "job.sql").output, str(sg.ConnectorError(f"the server did not like {SECRET} at all"))]
    masking._KNOWN.clear()
    Path("job.sql").write_text(f"{table} 'tabel' = 't')".replace("'password' = ", "'password' =\n"))
    shown.append(command("explain", "job.sql").output)
    assert ["PostgresSink" in shown[0], "***" in shown[1], "tabel" in shown[2]] == [True] * 3
    assert "hunter2" not in "".join(shown)


@pytest.mark.parametrize("option", ["'pasword' = 'hunter2'", "'password' =\n'${UNSET:-hunter2}' 'tabel'"])
def test_a_secret_under_a_misspelt_name_or_as_a_default_is_masked(option):
    with pytest.raises(sg.TopologyError, match=r"\*\*\*") as caught:
        load(f"CREATE TABLE t (n INT) WITH ({JDBC}, {option})")
    assert "hunter2" not in str(caught.value)


@pytest.mark.slow
def test_an_untidy_file_is_read_with_the_options_that_its_errors_name(capsys):
    Path("sales.csv").write_bytes("Sales\nname;day;amount\nMüller;01/02/2024;1.234\n".encode("cp1252"))

    def script(columns="", **more):
        return f"CREATE TABLE sales {columns} {files('sales.csv', 'csv', **more)}; SELECT * FROM sales"

    settled = {"csv_encoding": "cp1252", "csv_date__order": "dmy", "csv_decimal": ",", "csv_header": "2"}
    for missing, option in ("csv_encoding", "FORMAT.encoding"), ("csv_date__order", "FORMAT.date-order"):
        Path("job.sql").write_text(script(**{name: value for name, value in settled.items() if name != missing}))
        assert f"= is '{option}'" in command("run", "job.sql", "--device", "cpu").output
    run(script(**settled))
    run(script("(name STRING, `day` DATE, amount BIGINT)", **settled, csv_field__delimiter=";"))
    found = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert found == [{"name": "Müller", "day": "2024-02-01", "amount": 1234}] * 2
    Path("sales.csv").write_text("a\nb\n")
    assert run(script(csv_header="false")).rows_read == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "place", ["here", pytest.param("cluster", marks=[pytest.mark.ray, pytest.mark.xdist_group("ray")])]
)
def test_the_command_runs_a_script_with_its_dashboard_and_its_checkpoints(place):
    write_bids()
    Path("shop_rules.py").write_text("import streamgpu as sg\n@sg.udf\ndef double(n: int) -> int:\n    return 2 * n\n")
    load(f"""SET 'execution.checkpointing.dir' = '{Path("state").absolute().as_uri()}';
    SET 'execution.checkpointing.interval' = '100 ms';
    CREATE FUNCTION twice AS 'shop_rules.double' LANGUAGE PYTHON;
    CREATE TABLE bids (price BIGINT) {files("bids.jsonl", source_monitor__interval="1 s")};
    CREATE TABLE doubled {files("doubled")} AS SELECT twice(price) AS n FROM bids""")
    flags = ["--ui-port", "0", "--device", "cpu", *["--cluster", "local", "--workers", "1"] * (place == "cluster")]
    process = subprocess.Popen([*COMMAND, "run", "job.sql", *flags], env=ENVIRONMENT, stderr=subprocess.PIPE, text=True)
    try:
        url, _ = address(process)
        eventually(url, "/api/jobs/job", lambda status, facts: status == 200 and facts["rows_written"])
        wait_until(lambda: len(read_lines("doubled")) == len(ROWS))
    finally:
        process.terminate()
        process.communicate()
    assert [row["n"] for row in read_lines("doubled")] == [2 * price for _, price, _ in ROWS]
    assert (process.returncode, any(Path("state").iterdir())) == (0, True)
