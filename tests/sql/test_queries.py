"""What the random queries do not reach: names, parameters, order, arrays, errors, and the names of steps."""

import re
from decimal import Decimal

import pyarrow as pa
import pytest

pytest.importorskip("sqlglot")
pytest.importorskip("duckdb")

import streamgpu as sg
from streamgpu.connectors import MemorySink, MemorySpout
from streamgpu.testing import Harness
from tests.harness import Pushed, rows
from tests.sql.queries import ChangingTables, assert_same, oracle, rows_left

TABLES = {
    "r": pa.table({"a": [1, 2, 2, None, -7], "b": [10, None, 30, 40, 30], "s": ["x", "y", None, "x", "z"]}),
    "t": pa.table({"a": pa.array([2, 3, None, 1], pa.int32()), "c": [0.5, None, 2.0, -1.0]}),
    "nested": pa.table(
        {
            "id": [1, 2, 3],
            "tags": [["p", None, "q"], [], None],
            "items": [[{"sku": "k", "n": 2}], None, [{"sku": "l", "n": None}, {"sku": "m", "n": 1}]],
            "prices": pa.array([[("k", 5)], [], [("l", 6)]], pa.map_(pa.string(), pa.int64())),
            "shop": [{"Town": "Oslo"}, {"Town": "Oslo"}, None],
        }
    ),
    "Cased": pa.table({"id": [1], "ID": [2], "Name": ["n"], "a.b": [3]}),
}


def topology_of():
    topology = sg.Topology("queries")
    for name, table in TABLES.items():
        topology.spout(name, MemorySpout(table, batch_rows=2))
    return topology


def result(query, *arguments, **options):
    return topology_of().sql(query, *arguments, **options).collect(threads=1)


def in_duckdb(query):
    duck = oracle()
    for name in "r", "t", "nested":
        duck.from_arrow(TABLES[name]).create(name)
    return rows(duck.sql(query).to_arrow_table())


@pytest.mark.slow
@pytest.mark.parametrize(
    "query",
    [
        "SELECT * FROM r NATURAL JOIN t",
        "SELECT a, r.a, t.* FROM r FULL JOIN t USING (a)",
        "SELECT * FROM t LEFT JOIN (r JOIN t AS u ON r.a = u.a) ON r.a = t.a",
        "SELECT r.a, t.c FROM r JOIN t ON r.a = t.c",
        "SELECT s AS name, a + 1, COUNT(*) FROM r GROUP BY name, 2",
        "SELECT (a + 1) * 2, MAX(b) - MIN(b) FROM r GROUP BY a + 1 HAVING a + 1 > 0",
        "SELECT SUM(DISTINCT b), COUNT(DISTINCT s), BOOL_OR(a > 1), EVERY(a > 1), VAR_POP(b), STDDEV_SAMP(b) FROM r",
        "SELECT COUNT(*), SUM(a), BOOL_AND(a > 1), AVG(c) FROM t WHERE a > 9",
        "SELECT 1 FROM r HAVING COUNT(*) > 9",
        "SELECT 1 + 2, NULL",
        "SELECT a, s, GROUPING(a, s), COUNT(*), SUM(b) FROM r GROUP BY CUBE (a, s) HAVING GROUPING(a) = 0 OR a IS NULL",
        "SELECT a, b, COUNT(*) FROM r WHERE a > 9 GROUP BY GROUPING SETS ((a, b), (), a, ())",
        "SELECT s, b FROM r GROUP BY ROLLUP (s, (a, b))",
        "SELECT DISTINCT NULL AS nothing FROM r JOIN (SELECT NULL AS x) n ON TRUE",
        "SELECT * FROM (VALUES (1, 'a'), (2.5, NULL), (1 + 2, 'c')) AS v(n, s)",
        "SELECT a FROM r WHERE (a, b) IN (SELECT a, a * 10 FROM t)",
        "SELECT r.a, c FROM r JOIN t ON r.a = t.a AND b >= (SELECT MIN(b) FROM r AS o WHERE o.a >= t.a)",
        "SELECT a, (SELECT c FROM t WHERE t.a = r.a) FROM r",
        "SELECT r.a, n FROM r, LATERAL (SELECT COUNT(*) AS n FROM t WHERE t.a < r.a) AS l",
        "SELECT r.a, c FROM r LEFT JOIN LATERAL (SELECT c FROM t WHERE t.a >= r.a ORDER BY c DESC LIMIT 1) l ON TRUE",
        "SELECT a, RANK() OVER w, ROW_NUMBER() OVER (ORDER BY b, a) FROM r WINDOW w AS (ORDER BY a DESC)",
        "SELECT s, RANK() OVER (ORDER BY SUM(b)) FROM r GROUP BY s",
        "SELECT shop.Town, COUNT(*) FROM nested GROUP BY shop",
        "WITH r AS (SELECT a + 1 AS a FROM r), u AS (SELECT * FROM r) SELECT * FROM u UNION SELECT a FROM r",
        "SELECT a FROM r UNION ALL SELECT a FROM t INTERSECT SELECT 2",
        "SELECT x, y, COUNT(*) FROM (SELECT a AS x, a AS y FROM r) GROUP BY GROUPING SETS ((x), (y))",
        "SELECT x + 1, y FROM (SELECT a AS x, a + 1 AS y, 1 / (a - 2) FROM r) GROUP BY GROUPING SETS ((x), (y))",
        "SELECT a, (SELECT COUNT(*) + r.b FROM t WHERE t.a = r.a) FROM r",
        "SELECT a FROM r WHERE a <= ALL ((SELECT a FROM t) EXCEPT (SELECT NULL)) OR NOT EXISTS ((SELECT 1 FROM t))",
        "SELECT (SELECT s FROM r WHERE b = (SELECT MAX(b) FROM r))",
        "SELECT r.a, t.a FROM r LEFT JOIN t ON r.a >= t.a WHERE t.a = 1",
        "SELECT r.a, t.a FROM r LEFT JOIN t ON r.a > t.a WHERE t.a IS NOT DISTINCT FROM r.a",
        "SELECT a, b FROM r QUALIFY ROW_NUMBER() OVER (PARTITION BY a ORDER BY b DESC) = 1",
        "SELECT s, RANK() OVER (ORDER BY SUM(b)) AS place FROM r GROUP BY s QUALIFY place <= 2 AND s > 'x'",
        "SELECT -a AS a FROM r QUALIFY RANK() OVER (ORDER BY b) <= 3 AND a > 0",
    ],
)
def test_a_query_equals_duckdb(query):
    assert_same(rows(result(query)), in_duckdb(query.replace("EVERY", "BOOL_AND")), query)


@pytest.mark.slow
@pytest.mark.parametrize(
    "query",
    [
        "SELECT s FROM r ORDER BY b DESC, a",
        "SELECT -a AS a FROM r ORDER BY a NULLS LAST",
        "SELECT s, SUM(b) AS total FROM r GROUP BY s ORDER BY total + 0 DESC, MIN(a)",
        "SELECT b FROM r ORDER BY a, b OFFSET 1 ROW FETCH NEXT 3 ROWS ONLY",
        "SELECT a FROM r UNION SELECT a FROM t ORDER BY 1 DESC",
    ],
)
def test_collect_gives_rows_in_their_order(query):
    assert rows(result(query)) == in_duckdb(query)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT id, tag FROM nested CROSS JOIN UNNEST(tags) AS u(tag)", [(1, "p"), (1, None), (1, "q")]),
        ("SELECT id, tag FROM nested LEFT JOIN UNNEST(tags) AS u(tag) ON TRUE WHERE id > 1", [(2, None), (3, None)]),
        ("SELECT id, sku FROM nested, UNNEST(items) AS i WHERE i.n > 0", [(1, "k"), (3, "m")]),
        ("SELECT k, v FROM nested, UNNEST(prices) AS p(k, v)", [("k", 5), ("l", 6)]),
        (
            "SELECT id, n FROM nested LEFT JOIN UNNEST(tags) WITH ORDINALITY AS u(tag, n) ON TRUE",
            [(1, 1), (1, 2), (1, 3), (2, None), (3, None)],
        ),
        ("SELECT a FROM r WHERE (a, b) NOT IN (SELECT * FROM (VALUES (2, 30), (NULL, 10), (1, 40)))", [(-7,)]),
        ("SELECT * FROM UNNEST(ARRAY[1, 2]) AS u(n)", [(1,), (2,)]),
        ("SELECT AVG(a), AVG(b), AVG(CAST(a AS DECIMAL(3, 0))) FROM r WHERE a <> 2", [(-3, 20, Decimal(-3))]),
        ("SELECT AVG(a), COUNT(DISTINCT a, s) FROM r", [(0, 3)]),
        (
            "SELECT LISTAGG(s, '-'), ARRAY_AGG(b), FIRST_VALUE(b), LAST_VALUE(s) FROM r",
            [("x-y-x-z", [10, None, 30, 40, 30], 10, "z")],
        ),
        ("SELECT id, ID, name, c.`a.b` FROM cased AS C", [(1, 2, "n", 3)]),
        ("SELECT -a AS A FROM r ORDER BY a DESC LIMIT 1", [(-2,)]),
        ("SELECT a > 0 AS B, COUNT(*) FROM r WHERE a > 0 GROUP BY B", [(True, 3)]),
        ("WITH T AS (SELECT 1) SELECT COUNT(*) FROM t", [(4,)]),
        ("SELECT COUNT(*) FROM t NATURAL JOIN (SELECT 1 AS A)", [(4,)]),
        ("SELECT COUNT(*) FROM (SELECT * FROM r LIMIT 3)", [(3,)]),
    ],
)
def test_a_query_has_flinks_meaning(query, expected):
    assert rows(result(query)) == expected


def test_columns_are_named_as_in_flink():
    stream = topology_of().sql("SELECT r.a, t.a, b + 1, s AS Text, shop.town FROM r, t, nested")
    assert stream.schema.names == ["a", "a0", "EXPR$2", "Text", "town"]


@pytest.mark.slow
def test_text_in_views_is_collected_and_sorted():
    """Arrow can neither take nor sort them."""
    (topology := sg.Topology("views")).spout("r", MemorySpout(pa.table({"s": TABLES["r"]["s"].cast(pa.string_view())})))
    counts = topology.sql("SELECT s, COUNT(*) FROM r GROUP BY s ORDER BY s DESC")
    assert counts.schema.field("s").type == pa.string_view()
    assert rows(counts.collect()) == [("z", 1), ("y", 1), ("x", 2), (None, 1)]


@pytest.mark.slow
def test_parameters_are_values_and_never_text():
    assert rows(result("SELECT ?, a FROM r WHERE s = ? ORDER BY b LIMIT ?", ["' OR 1", "x", 1])) == [("' OR 1", 1)]
    assert rows(result("SELECT a FROM r WHERE b = :b OR a = :b", {"b": 10})) == [(1,)]


@pytest.mark.slow
def test_a_subquery_for_one_value_that_has_two_is_an_error():
    with pytest.raises(sg.DataError, match="more than one row"):
        result("SELECT (SELECT b FROM r WHERE r.a = t.a) FROM t")


@pytest.mark.slow
def test_a_count_that_is_0_only_for_want_of_rows_does_not_stop_a_job():
    share = "SELECT a, 100 * COUNT(*) / (SELECT COUNT(*) FROM r) FROM r GROUP BY a"
    queries = {"mean": "SELECT 100 * COUNT(a) / COUNT(*) FROM r", "share": share}
    queries["joined"] = "SELECT a FROM r, (SELECT COUNT(*) AS n FROM r) WHERE 6 / n > a"
    job = ChangingTables({"r": pa.schema({"a": pa.int64()})}, queries, updating=["r"])
    job.harness.checkpoint()
    assert rows_left(job.harness.output("mean rows")) == [(None,)]
    for a in 1, None, 1:
        job.change("r", [{"a": a}])
        assert job.check() == set(queries)


@pytest.mark.slow
def test_a_row_that_waits_for_its_partner_is_not_divided_by_zero():
    padded = "FROM r LEFT JOIN t ON r.a = t.a"
    queries = {
        "counted": f"SELECT a, 100 / n FROM (SELECT r.a, COUNT(t.a) AS n {padded} GROUP BY r.a)",
        "filtered": f"SELECT r.a {padded} WHERE 100 / COALESCE(t.a, 0) > 1",
    }
    job = ChangingTables({name: pa.schema({"a": pa.int64()}) for name in "rt"}, queries, updating=[])
    for name in "rt":
        job.change(name, [{"a": 5}])
    assert job.check() == set(queries)


@pytest.mark.slow
@pytest.mark.parametrize("query", ["SELECT 1 / (a - 2) FROM r", "SELECT SUM(1 / (a - 2)) FROM r"])
def test_a_row_that_stays_cannot_be_divided_by_zero(query):
    with pytest.raises(sg.DataError, match="divides by zero"):
        result(query)


@pytest.mark.slow
@pytest.mark.parametrize("pause", [Harness.checkpoint, Harness.finish, lambda h: [h.advance("1s") for _ in range(3)]])
def test_a_subquery_for_one_value_may_have_two_only_for_a_moment(pause, device_name):
    schemas = {name: pa.schema({"a": pa.int64(), "s": pa.string()}) for name in "rt"}
    query = "SELECT (SELECT a FROM t WHERE t.s = r.s) FROM r"
    job = ChangingTables(schemas, {"value": query}, updating=["t"], device=device_name)
    job.change("r", [{"s": "x"}])
    job.change("t", [{"a": 0, "s": "x"}])
    for a in range(1, 40):
        job.change("t", [{"a": a, "s": "x"}])
        job.harness.advance("100ms")
        job.change("t", [], [0])
    assert job.check()
    job.harness.restore()
    job.change("t", [{"a": 0, "s": "x"}])
    with pytest.raises(sg.DataError, match="more than one row"):
        pause(job.harness)


@pytest.mark.slow
def test_sets_and_empty_groups_follow_changes_on_each_device(device_name):
    schemas = {name: pa.schema({"a": pa.int64()}) for name in "rt"}
    queries = {"rest": "SELECT a FROM r EXCEPT ALL SELECT a FROM t", "total": "SELECT COUNT(*), SUM(a) FROM r"}
    job = ChangingTables(schemas, queries, updating=schemas, device=device_name)
    job.check()
    job.change("r", [{"a": a} for a in (1, 1, 1, None, None)])
    job.change("t", [{"a": 1}])
    assert job.check() == set(queries)
    job.change("r", [], range(5))
    job.check()
    job.harness.restore()
    job.change("r", [{"a": 2}])
    job.check()


@pytest.mark.slow
def test_a_join_to_a_groups_least_value_is_a_top_1_that_follows_changes():
    query = """SELECT r.*, m.a, least FROM r, (SELECT a, MIN(b) AS least FROM r GROUP BY a) m
        WHERE r.a = m.a AND b = least AND s <> 'z'"""
    job = ChangingTables({"r": TABLES["r"].schema}, {"best": query}, updating=["r"])
    assert " join " not in job.topology().explain()
    job.change(
        "r", [*TABLES["r"].to_pylist(), {"a": 1, "b": 10, "s": "y"}, {"a": 1, "b": 5, "s": "z"}, {"a": 4, "s": "x"}]
    )
    assert not job.check()
    job.change("r", [], [6])
    assert job.check()


def test_an_updating_spouts_name_is_its_table():
    spout, topology = Pushed({"id": pa.int64(), "_op": pa.string()}), sg.Topology("spout")
    spout.changelog = sg.Changelog(("id",))
    topology.spout("orders", spout)
    assert topology.sql("SELECT * FROM orders")._port.update_key == ("id",)


@pytest.mark.slow
def test_editing_one_query_keeps_the_state_of_the_others():
    def job(*more):
        topology = sg.Topology("edits")
        topology.spout("r", Pushed({"a": pa.int64()}))
        for name, query in (
            *more,
            ("sizes", "SELECT n, COUNT(*) AS keys FROM (SELECT COUNT(*) AS n FROM r GROUP BY a) GROUP BY n"),
        ):
            topology.sql(query, name=name).sink(f"{name} rows", MemorySink())
        return topology

    harness = Harness(job())
    harness.push("r", {"a": [1, 1, 2]})
    harness.restore(job(("totals", "SELECT a, COUNT(*) FROM r GROUP BY a")))
    harness.push("r", {"a": [2]})
    assert rows_left(harness.output("sizes rows")) == [(2, 2)]
    assert harness.table("sizes").to_pylist() == [{"n": 2, "keys": 2}]
    assert 'bolt "sizes-aggregate-1"' in job().explain()


@pytest.mark.slow
@pytest.mark.parametrize("edited", ["COUNT(*) + 1", "SUM(a)"])
def test_an_edit_cannot_strand_the_row_of_no_input(edited):
    job = ChangingTables({"r": pa.schema({"a": pa.int64()})}, {"total": "SELECT COUNT(*) AS n FROM r"}, updating=[])
    job.check()
    job.queries = {"total": f"SELECT {edited} AS n FROM r"}
    with pytest.raises(sg.TopologyError, match="retractions would not match"):
        job.harness.restore(job.topology())


@pytest.mark.slow
def test_edited_values_are_not_taken_for_those_that_were_read():
    def job(value):
        topology = sg.Topology("values")
        topology.spout("r", Pushed({"a": pa.int64()}))
        topology.sql(f"SELECT * FROM r JOIN (VALUES ({value})) AS v(a) USING (a)").sink("out", MemorySink())
        return topology

    harness = Harness(job(1))
    harness.restore(job(1))
    with pytest.raises(sg.TopologyError, match="the rows of VALUES have changed"):
        harness.restore(job(2))


def steps(query):
    topology = topology_of()
    topology.sql(query).sink("out", MemorySink())
    return re.findall(
        r'bolt "[\w-]+": ((?:keep|\w+ join) .*?)(?:, keeping every row)?$', topology.explain(), re.MULTILINE
    )


def test_filters_go_before_joins_and_no_table_is_joined_without_a_key_that_it_could_have():
    assert steps(
        """SELECT s FROM r, nested, t
        WHERE (r.a = t.a AND b = 1 AND c = 2 OR r.a = t.a AND b = 3 AND c = 4) AND id = t.a AND id > 0"""
    ) == [
        "keep (b == 1) | (b == 3)",
        "keep (c == 2) | (c == 4)",
        "keep id > 0",
        "inner join of r.a to t.a where ((r.b == 1) & (t.c == 2)) | ((r.b == 3) & (t.c == 4))",
        "inner join of t.a to nested.id",
    ]


@pytest.mark.parametrize(
    ("query", "message", "pointed_at"),
    [
        ("SELECT a FROM rr", 'There is no table "rr". Did you mean "r"?', "rr"),
        ("SELECT nested.tag FROM nested", 'There is no column "tag". Did you mean "tags"?', "tag"),
        ("SELECT a FROM r, t", '"a" is ambiguous: it could be r.a or t.a.', "a"),
        ("SELECT Id FROM Cased", "is ambiguous", "Id"),
        ("SELECT * FROM r, r", 'Two tables are named "r"', "r"),
        ("SELECT b, COUNT(*) FROM r GROUP BY a", '"b" must be in GROUP BY', "b"),
        ("SELECT * FROM r GROUP BY a", '* includes "b"', "*"),
        ("SELECT a FROM r WHERE SUM(a) > 1", "An aggregate can only be in", "SUM"),
        ("SELECT MAX(SUM(a)) FROM r", "not inside another", "SUM"),
        ("SELECT SUM(s) FROM r", "SUM needs numbers", "SUM"),
        ("SELECT a FROM r WHERE b", "A condition must be a BOOLEAN", "b"),
        ("SELECT DISTINCT a FROM r ORDER BY b", "With DISTINCT", "b"),
        ("SELECT a FROM r UNION SELECT a, c FROM t", "This has 2 columns", "a, c FROM t"),
        ("SELECT a FROM r UNION SELECT s FROM r", "CAST one of them", "s FROM r"),
        ("SELECT a FROM r WHERE a IN (SELECT * FROM t)", "This subquery has 2 columns", "* FROM t"),
        ("SELECT a FROM r LIMIT -1", "a whole number of rows", "1"),
        ("SELECT a FROM r WHERE a = ?", "This parameter has no value", "?"),
        ("SELECT a FROM r LEFT JOIN t", "needs ON or USING", "t"),
        ("SELECT 1 FROM r GROUP BY CUBE (a, b, s, a, b, s, a)", "at most 64 grouping sets", None),
        ("SELECT GROUPING(b) FROM r GROUP BY ROLLUP (a)", "GROUPING takes keys", "GROUPING"),
        ("SELECT a FROM r QUALIFY a > 1", "QUALIFY needs a function with OVER", "a > 1"),
        ("SELECT DISTINCT ON (a) b FROM r", "ON in DISTINCT is not supported", "a"),
        ("SELECT * EXCEPT (a) FROM r", "EXCEPT in STAR is not supported", "a"),
        ("SELECT * FROM r TABLESAMPLE (5 PERCENT)", "SAMPLE in TABLE is not supported", "5"),
        ("SELECT * FROM db.r", "DB in TABLE is not supported", "db"),
        ("SELECT * FROM r ANTI JOIN t ON TRUE", "ANTI JOIN is not supported", "t"),
        ("SELECT /*+ STATE_TTL('r' = '1d') */ a FROM r", "HINT in SELECT is not supported", None),
        ("SELECT a FROM r ORDER BY a FETCH FIRST 1 ROW WITH TIES", "WITH TIES", None),
        ("SELECT LISTAGG(s) WITHIN GROUP (ORDER BY a) FROM r", "WITHIN GROUP is not supported", None),
        ("SELECT ARRAY_AGG(s ORDER BY a) FROM r", "ORDER is not supported", None),
        ("WITH RECURSIVE w AS (SELECT 1) SELECT * FROM w", "RECURSIVE in WITH is not supported", None),
        (
            "SELECT * FROM r WHERE EXISTS (SELECT 1 FROM (SELECT * FROM t WHERE c = b))",
            "A column of an outer query",
            "b",
        ),
        ("SELECT (SELECT MAX(b) FROM t) FROM r", "An aggregate of only an outer query's columns", "MAX"),
        ("SELECT * FROM r LEFT JOIN t ON b IN (SELECT 1)", "A subquery in this place", None),
        ("SELECT * FROM r, LATERAL TABLE(split(s))", "A table function is not supported", None),
        ("SELECT * FROM r OUTER APPLY (SELECT 1) x", "APPLY is not supported", None),
        ("SELECT * FROM r OUTER JOIN t USING (a)", "must be LEFT, RIGHT or FULL", "t"),
        ("SELECT a FROM r GROUP BY DISTINCT ROLLUP (a), a", "GROUP BY DISTINCT is not supported", None),
        ("SELECT ROW_NUMBER() FROM r", "ROW_NUMBER needs OVER", "ROW_NUMBER"),
        ("DELETE FROM r", "DELETE is not supported", "r"),
        ("SELECT 1; SELECT 2", "sql() takes one query", None),
    ],
)
def test_a_mistake_is_shown_in_its_line_and_adds_no_step(query, message, pointed_at):
    topology = topology_of()
    with pytest.raises(sg.TopologyError, match=re.escape(message)) as raised:
        topology.sql(f"-- A comment.\n{query}")
    *_, place, line, caret, caller = str(raised.value).splitlines()
    assert "test_queries.py" in caller
    if pointed_at:
        assert (place, line[caret.index("^") : len(caret)]) == ("  line 2 of the query:", pointed_at)
    assert [node.name for node in topology._graph.nodes] == list(TABLES)
