"""Scalar expressions on columns, with nulls, negatives and wide characters, against DuckDB and Python."""

import hashlib
import json
import random
import re
from datetime import UTC, date, datetime, timedelta
from decimal import ROUND_DOWN, ROUND_HALF_UP, Context, Decimal
from pathlib import Path

import pyarrow as pa
import pytest

pytest.importorskip("sqlglot")
pytest.importorskip("duckdb")

import streamgpu as sg
from streamgpu.expr import stored
from streamgpu.expr.api import Expr
from streamgpu.expr.resolve import resolve
from streamgpu.sql.functions import FUNCTIONS
from streamgpu.sql.scope import PROCTIME, PROCTIME_TYPE
from tests.sql.scalars import evaluate, typed

ROWS = 400
EXACT = Context(prec=200)


def column(seed, make, type=None):
    draw = random.Random(seed)
    return pa.array([None if draw.random() < 0.1 else make(draw) for _ in range(ROWS)], type)


def text_of(alphabet, longest):
    return lambda draw: "".join(draw.choices(alphabet, k=draw.randint(0, longest)))


def moment(draw):
    day = date(1960, 1, 1) + timedelta(days=draw.randint(0, 30_000))
    day = day.replace(day=1) - timedelta(days=draw.randint(0, 3)) if draw.random() < 0.5 else day
    return datetime(day.year, day.month, day.day) + timedelta(milliseconds=draw.randrange(86_400_000))


TABLE = pa.table(
    {
        "a": column(1, lambda draw: draw.randint(-50, 50), pa.int32()),
        "b": column(2, lambda draw: draw.choice([-7, -2, -1, 1, 3, 10**12]), pa.int64()),
        "n": column(3, lambda draw: draw.randint(1, 6), pa.int64()),
        "x": column(4, lambda draw: draw.randint(-4000, 4000) / 16),
        "m": column(5, lambda draw: Decimal(draw.randint(-99_999, 99_999)) / 100, pa.decimal128(7, 2)),
        "f": column(6, lambda draw: draw.random() < 0.5),
        "s": column(7, text_of("ab é😀%", 7)),
        "u": column(8, text_of("abé", 2)),
        "p": column(9, text_of("abé%%_", 4)),
        "t": column(10, moment, pa.timestamp("ms")),
        "v": column(11, moment, pa.timestamp("ms")),
        "d": column(12, lambda draw: moment(draw).date()),
        "l": column(13, lambda draw: draw.choices([1, 2, 3, None], k=draw.randint(0, 4)), pa.list_(pa.int32())),
    }
)
# Each is the same text for DuckDB, or a pair of ours and DuckDB's.
GROUPS = {
    "numbers": [
        ("a / b", "a // b"),
        "a % b",
        "MOD(b, n)",
        "-a * n + b",
        "x / n",
        ("MOD(x, n)", "x % n"),
        "m * a - 0.5",
        "m % 0.7",
        "ROUND(m, 1)",
        ("TRUNCATE(m)", "trunc(m)"),
        "FLOOR(m) + CEIL(m)",
        ("ROUND(x, 1)", "round(x::DECIMAL(18, 4), 1)::DOUBLE"),
        "ROUND(a, -1)",
        ("CAST(x AS INT)", "trunc(x)::INT"),
        ("GREATEST(a, m)", "if(a + m IS NULL, NULL, greatest(a, m))"),
    ],
    "logic": [
        "f AND a > 0 OR x < 0",
        "NOT (f OR a < 0)",
        "f IS NOT TRUE",
        "a IN (1, 2, -3, n)",
        "a NOT IN (1, NULL, 3)",
        "x IN (0.5, 2, -1.25)",
        "m BETWEEN a AND x",
        "a IS DISTINCT FROM n",
        ("(a, s) < (n, u)", "a < n OR (a = n AND s < u)"),
        "CASE WHEN f THEN a WHEN x > 0 THEN m END",
        "CASE u WHEN 'a' THEN 'first' WHEN s THEN 'same' ELSE u END",
        "COALESCE(a, n, 0)",
        "NULLIF(n, a)",
        "d < t",
        "t >= '2000-01-01 12:00:00'",
        ("CASE WHEN a <> 0 THEN 100 / a END", "100 // nullif(a, 0)"),
    ],
    "text in the kernel": [
        "s LIKE p",
        "s NOT LIKE '%a_b%'",
        "s LIKE 'a%'",
        "s LIKE '%!%_' ESCAPE '!'",
        "SUBSTRING(s FROM n FOR 2)",
        "LEFT(s, n)",
        "RIGHT(s, n)",
        "POSITION(u IN s)",
        "TRIM(s)",
        ("TRIM(LEADING u FROM s)", "ltrim(s, u)"),
        "RTRIM(s, 'é😀')",
        "ASCII(s)",
        ("SPLIT_INDEX(s, ' ', n - 1)", "if(s = '', NULL, string_split(s, ' ')[n])"),
    ],
    "text on the host": [
        "s || u",
        ("CONCAT(s, '-', u)", "s || '-' || u"),
        ("CONCAT_WS(u, s, p)", "if(u IS NULL, NULL, concat_ws(u, s, p))"),
        "LPAD(s, 5, 'xy')",
        "RPAD(s, 4, 'é')",
        "REPLACE(s, 'a', 'é$0')",
        ("REGEXP_REPLACE(s, '[ab]+', '$')", "regexp_replace(s, '[ab]+', '$', 'g')"),
        "REVERSE(s)",
        "CAST(m AS STRING)",
        "CAST(CAST(a AS STRING) AS BIGINT)",
        "CAST(x AS DECIMAL(9, 4))",
    ],
    "times": [
        "t + INTERVAL '13' MONTH",
        ("d - INTERVAL '1' YEAR", "(d - INTERVAL 1 YEAR)::DATE"),
        "t - a * INTERVAL '90' MINUTE",
        ("TIMESTAMPADD(MONTH, a, t)", "t + to_months(a)"),
        ("TIMESTAMPADD(DAY, a, d)", "d + a"),
        ("TIMESTAMPDIFF(HOUR, t, v)", "date_sub('hour', t, v)"),
        ("TIMESTAMPDIFF(MONTH, t, v)", "date_sub('month', t, v)"),
        "EXTRACT(WEEK FROM d)",
        "EXTRACT(ISOYEAR FROM t)",
        "QUARTER(d)",
        ("DAYOFWEEK(t)", "dayofweek(t) + 1"),
        ("FLOOR(t TO HOUR)", "date_trunc('hour', t)"),
        ("FLOOR(t TO MONTH)", "date_trunc('month', t)::TIMESTAMP"),
        ("CEIL(t TO DAY)", "date_trunc('day', t - INTERVAL 1 MILLISECOND)::TIMESTAMP + INTERVAL 1 DAY"),
    ],
    "formats": [
        ("DATE_FORMAT(t, 'yyyy/M/d H:mm:ss.SSS')", "strftime(t, '%Y/%-m/%-d %-H:%M:%S.%g')"),
        ("TO_TIMESTAMP(DATE_FORMAT(t, 'dd.MM.yyyy HHmm'), 'dd.MM.yyyy HHmm')", "date_trunc('minute', t)"),
    ],
    "arrays": [
        "l[n]",
        ("CARDINALITY(l)", "len(l)"),
        ("ARRAY[a, n]", "[a, n]"),
        ("ARRAY_APPEND(l, a)", "if(l IS NULL, NULL, list_append(l, a))"),
        ("ARRAY_POSITION(l, n)", "if(l IS NULL OR n IS NULL, NULL, coalesce(list_position(l, n), 0))"),
        ("ARRAY_SLICE(l, n, -1)", "l[n:-1]"),
        ("MAP['a', a, 'b', n][u]", "CASE u WHEN 'a' THEN a WHEN 'b' THEN n END"),
    ],
}
_IN_KERNELS = "numbers", "text in the kernel", "times"


@pytest.mark.slow
@pytest.mark.parametrize(
    "group", [name if name in _IN_KERNELS else pytest.param(name, marks=pytest.mark.not_emulated) for name in GROUPS]
)
def test_expressions_equal_duckdb(group, duck, stream):
    pairs = dict((each, each) if isinstance(each, str) else each for each in GROUPS[group])
    found = evaluate(pairs, TABLE, stream)
    if duck:
        duck.register("given", TABLE)
        expected = list(zip(*duck.sql(f"SELECT {', '.join(pairs.values())} FROM given").fetchall(), strict=True))
    else:
        expected = [each.to_pylist() for each in evaluate(pairs, TABLE).columns]
    for text, wanted in zip(pairs, expected, strict=True):
        rows = zip(found[text].to_pylist(), wanted, TABLE.to_pylist(), strict=True)
        assert next(((text, ours, theirs, row) for ours, theirs, row in rows if ours != theirs), None) is None


@pytest.mark.slow
def test_wide_decimals_are_rounded_as_python_rounds_them(stream):
    """A product or a scaled dividend of over 128 bits is divided before it is narrowed."""

    def decimals(seed, digits, type):
        def make(draw):
            units = draw.choice([-1, 1]) * draw.randint(1, 10 ** draw.choice(digits) - 1)
            return EXACT.scaleb(Decimal(units), -type.scale)

        return column(seed, make, type)

    table = pa.table(
        {"a": decimals(1, [1, 19, 32], pa.decimal128(38, 18)), "b": decimals(2, [3, 20, 34], pa.decimal128(38, 18))}
    )
    oracles = {"a * b": EXACT.multiply, "a / b": EXACT.divide, "a % b": EXACT.remainder, "a - b": EXACT.subtract}
    found = evaluate(oracles, table, stream)
    for text, oracle in oracles.items():
        step = Decimal(1).scaleb(-found[text].type.scale)
        expected = [
            None if None in pair.values() else oracle(*pair.values()).quantize(step, ROUND_HALF_UP, EXACT)
            for pair in table.to_pylist()
        ]
        assert found[text].to_pylist() == expected, text
    huge = pa.table(
        {"a": pa.array([Decimal(10**19)], table["a"].type), "b": pa.array([Decimal(10**13)], table["b"].type)}
    )
    with pytest.raises(sg.DataError, match=r"`a \* b` has a value that does not fit"):
        evaluate(oracles, huge, stream)


@pytest.mark.slow
def test_floats_are_rounded_and_written_by_their_shortest_digits():
    table = pa.table({"x": column(1, lambda draw: float(f"{draw.randint(-99_999, 99_999)}e{draw.randint(-12, 8)}"))})
    found = evaluate(["ROUND(x, 2)", "TRUNCATE(x, 2)", "CAST(x AS STRING)"], table)
    for x, rounded, truncated, text in zip(table["x"].to_pylist(), *found.to_pydict().values(), strict=True):
        if x is not None:
            places = [float(Decimal(repr(x)).quantize(Decimal("0.01"), way)) for way in (ROUND_HALF_UP, ROUND_DOWN)]
            spelling = r"-?\d+\.\d+" if 1e-3 <= abs(x) < 1e7 or not x else r"-?[1-9]\.\d+E-?\d+"
            assert ([rounded, truncated], float(text), bool(re.fullmatch(spelling, text))) == (places, x, True)


@pytest.mark.slow
def test_json_paths_find_what_python_finds(stream):
    keys = ["a", "é\n", "😀", '"}']

    def value(draw, depth):
        scalar = draw.choice([None, True, -12, 0.5, "", 'x"\\]', "é😀\t", "{"])
        kind = draw.choice([dict, dict, list, None] if depth < 2 else [dict, None, None] if depth < 3 else [None])
        items = [value(draw, depth + 1) for _ in range(draw.randint(0, 4) if kind else 0)]
        return dict(zip(draw.sample(keys, 4), items, strict=False)) if kind is dict else items if kind else scalar

    def document(draw):
        text = json.dumps(value(draw, 0), ensure_ascii=draw.random() < 0.5, indent=draw.choice([None, 1]))
        return draw.choice([text[:-1], f"{text} x"]) if draw.random() < 0.1 else text

    def follow(text, *steps):
        try:
            found = json.loads(text)
            for step in steps:
                found = found[step] if isinstance(found, dict if isinstance(step, str) else list) else None
        except (ValueError, LookupError, TypeError):
            return None
        return found

    def scalar(found):
        return (
            None
            if found is None or isinstance(found, dict | list)
            else found
            if isinstance(found, str)
            else json.dumps(found)
        )

    table = pa.table({"j": column(1, document)})
    texts = [
        "JSON_VALUE(j, '$.a')",
        "JSON_VALUE(j, '$[''😀''][''é\n'']')",
        "JSON_QUERY(j, '$[1]')",
        "JSON_EXISTS(j, '$.a[0]')",
    ]
    found = evaluate(texts, table, stream)
    assert all(each.null_count < ROWS for each in found.columns)
    for text, first, second, part, exists in zip(table["j"].to_pylist(), *found.to_pydict().values(), strict=True):
        item = follow(text, 1)
        assert (first, second) == (scalar(follow(text, "a")), scalar(follow(text, "😀", "é\n"))), text
        assert (part and json.loads(part)) == (item if isinstance(item, dict | list) else None), text
        assert exists == (None if text is None else follow(text, "a", 0) is not None), text


@pytest.mark.slow
def test_local_times_go_by_the_time_zone():
    noon = datetime(2024, 7, 1, 12, tzinfo=UTC)
    table = pa.table(
        {"ms": [int(noon.timestamp()) * 1000], "t": pa.array([datetime(2024, 7, 1, 14)], pa.timestamp("ms"))}
    )
    instant = "TO_TIMESTAMP_LTZ(ms, 3)"
    expected = {
        f"HOUR({instant})": 14,
        f"CAST({instant} AS STRING)": "2024-07-01 14:00:00.000",
        f"CAST({instant} AS TIMESTAMP(3))": datetime(2024, 7, 1, 14),
        "CAST(t AS TIMESTAMP_LTZ(3))": noon,
        f"{instant} = t": True,
        f"{instant} IN ('2024-07-01 14:00:00')": True,
        f"FLOOR({instant} TO DAY)": datetime(2024, 6, 30, 22, tzinfo=UTC),
        "UNIX_TIMESTAMP('2024-07-01 14:00:00')": noon.timestamp(),
    }
    assert evaluate(expected, table, time_zone="Europe/Paris").to_pylist() == [expected]


@pytest.mark.slow
def test_hashes_are_hashlibs():
    texts = [None, *("é" * (length // 2) + "a" * (length % 2) for length in range(200))]
    table, names = pa.table({"s": ["cut off", *texts]}).slice(1), ["md5", "sha1", "sha224", "sha256"]
    for name, found in zip(names, evaluate([f"{name}(s)" for name in names], table).columns, strict=True):
        assert found.to_pylist() == [None, *(hashlib.new(name, text.encode()).hexdigest() for text in texts[1:])]


@pytest.mark.slow
def test_the_clock_is_processing_time_in_the_time_zone():
    table = pa.table({PROCTIME: pa.array([datetime(2024, 7, 1, 23, 30, tzinfo=UTC)], PROCTIME_TYPE)})
    expected = {
        "CURRENT_DATE": date(2024, 7, 2),
        "LOCALTIMESTAMP": datetime(2024, 7, 2, 1, 30),
        "CAST(CURRENT_TIME AS STRING)": "01:30:00",
        "HOUR(PROCTIME())": 1,
        "NOW() = CURRENT_TIMESTAMP": True,
    }
    assert evaluate(expected, table, time_zone="Europe/Paris").to_pylist() == [expected]


@sg.udf
def halved(n: int, suffix: str) -> int:
    return n // 2 + len(suffix)


@pytest.mark.slow
def test_users_functions_are_called_and_come_before_built_in_ones():
    functions = {"halved": halved, "upper": lambda text: text.str.len_chars()}
    found = evaluate(["HALVED(one + 7, 'one')", "UPPER('abc')"], functions=functions)
    assert list(found.to_pylist()[0].values()) == [7, 3]


@pytest.mark.slow
def test_a_parameter_is_a_value_whatever_it_holds():
    topology = sg.Topology("job")
    topology.spout("t", sg.connectors.MemorySpout(pa.table({"s": ["a", "' OR '' = '", "s"]})))
    for value in "' OR '' = '", "s":
        assert topology.sql("SELECT s FROM t WHERE s = ?", [value]).collect()["s"].to_pylist() == [value]


def test_a_long_chain_of_conditions_is_translated():
    assert typed(" OR ".join(f"a = {n}" for n in range(1500)), TABLE.schema).type == pa.bool_()


def test_a_checkpoint_can_store_each_expression():
    for each in (each for group in GROUPS.values() for each in group):
        before = typed(each if isinstance(each, str) else each[0], TABLE.schema)
        after = resolve(Expr(stored.decode(json.loads(json.dumps(stored.encode(before.node))), "")), TABLE.schema)
        assert (after.stable_name, after.type) == (before.stable_name, before.type)


@pytest.mark.parametrize(
    ("text", "message", "marked"),
    [
        ("1 + UPPR(s)", 'There is no function "UPPR". Did you mean "UPPER"?', "UPPR"),
        ("SHA512(s)", "SHA512 is not supported.", "SHA512"),
        ("RAND()", "when a job is restored", "RAND"),
        ("UPPER(a)", "UPPER takes text here, and not INT.", "a"),
        ("LPAD(s, 2)", "LPAD takes 3 arguments, not 2.", "LPAD"),
        ("REPLACE(s, u, 'x')", "REPLACE takes a literal or a parameter here", "u"),
        ("UPPER(DISTINCT s)", "DISTINCT is not supported.", "s"),
        ("s ILIKE 'a'", "ILIKE is not supported.", "s ILIKE 'a'"),
        ("a + 0x10", "A number is in decimal.", "0x10"),
        ("a & 1", "BITWISE AND is not supported.", "a & 1"),
        ("a::STRING", "Write CAST(value AS type).", "a"),
        ("s + 1", "To join text, use ||.", "s + 1"),
        ("t - v", "Use TIMESTAMPDIFF.", "t - v"),
        ("s = 1", "STRING cannot be compared with INT.", "s = 1"),
        ("a AND f", "A condition must be a BOOLEAN, and this is INT.", "a"),
        ("CAST(a AS STRNG)", 'Did you mean "STRING"?', "STRNG"),
        ("CAST(b AS TIMESTAMP)", "use TO_TIMESTAMP_LTZ", "CAST"),
        ("CASE WHEN f THEN 1 ELSE s END", "have no type in common: INT and STRING", "CASE"),
        ("DATE '2023-02-29'", "'2023-02-29' is not a DATE.", "'2023-02-29'"),
        ("INTERVAL '1' MONTH", "can only be added to a time", "'1'"),
        ("t + INTERVAL '1.5' HOUR", "'1.5' is not an interval of HOUR.", "'1.5'"),
        ("t + INTERVAL a DAY", "multiply that by any expression", "a"),
        ("EXTRACT(YAER FROM t)", 'Did you mean "YEAR"?', "EXTRACT"),
        ("DATE_FORMAT(t, 'YYYY')", "A format cannot have YYYY", "DATE_FORMAT"),
        ("JSON_VALUE(s, '$.a[*]')", "The path $.a[*] is not supported.", "JSON_VALUE"),
        ("REGEXP_EXTRACT(s, '(?=a)')", "Invalid regular expression", "REGEXP_EXTRACT"),
        ("s LIKE 'a!b' ESCAPE '!'", "! must be followed by", "s LIKE 'a!b' ESCAPE '!'"),
        ("l[0]", "The first element of an ARRAY is number 1.", "l[0"),
        ("CAST(a AS INT, 1", "Expected )", ","),
        ("REPEAT(s, 1000000)", "at most 65,536", "REPEAT"),
    ],
)
def test_a_mistake_is_named_and_marked(text, message, marked):
    with pytest.raises(sg.TopologyError) as caught:
        typed(text, TABLE.schema)
    first, _, line, caret = str(caught.value).splitlines()[:4]
    assert message in first
    assert line[caret.index("^") : len(caret)] == marked


def test_the_manual_lists_every_function():
    listed = set(re.findall(r"[A-Z][A-Z_0-9]*", (Path(__file__).parents[2] / "docs/sql-functions.md").read_text()))
    assert FUNCTIONS.keys() - listed == set()
