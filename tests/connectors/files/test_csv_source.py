import csv
import gzip
import io
import itertools
import random
import tracemalloc

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from streamgpu.connectors.files import FileSpout
from streamgpu.core.errors import ConnectorError, TopologyError
from tests.connectors.files.driver import assert_resumes_anywhere, read

SIZES = [1, 23, 200, 1 << 20]
TEXTS = pa.schema(dict.fromkeys("abc", pa.string()))
ID_NAME = pa.schema({"id": pa.int64(), "name": pa.string()})


def spout_of(tmp_path, data, schema=ID_NAME, name="a.csv", **options):
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return FileSpout(tmp_path / name, schema=schema, **options)


def awkward(seed, rows, ending):
    """Return a file that Python wrote, its rows, and the line that each starts on."""
    rng = random.Random(seed)
    pieces = ["x", "é", ",", '"', "\n", "\r\n", " ", "\0", "\ufeff", "word" * 3]
    out, wanted, lines = io.StringIO(), [], []
    out.write(f"{ending}a,b,c{ending}")
    for _ in range(rows):
        out.write(rng.choice(["", "", "", ending, " \t" + ending]))
        lines.append(out.getvalue().count("\n") + 1)
        cells = ["".join(rng.choices(pieces, k=rng.randint(1, 5))) for _ in "abc"]
        csv.writer(out, lineterminator=ending, quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])).writerow(cells)
        wanted.append(dict(zip("abc", cells, strict=True)))
    return out.getvalue().removesuffix(ending if seed % 2 else "").encode("utf-8-sig"), wanted, lines


@pytest.mark.parametrize(("seed", "name", "ending"), [(0, "a.csv", "\n"), (1, "a.csv", "\r\n"), (3, "a.csv.gz", "\n")])
@pytest.mark.parametrize("max_bytes", SIZES)
def test_reads_what_python_wrote_with_true_line_numbers(tmp_path, seed, name, ending, max_bytes):
    data, rows, lines = awkward(seed, 80, ending)
    spout = spout_of(tmp_path, data, TEXTS, name)
    found = read(spout, max_bytes)
    assert (found.rows, found.lines, found.rejected) == (rows, lines, [])
    assert found.nbytes == spout.total_input_bytes()


def test_resumes_anywhere_in_files_with_different_headers(tmp_path):
    spout_of(tmp_path, awkward(0, 8, "\n")[0] + b"bad\n1,2,3\n", name="1.csv")
    spout_of(tmp_path, b"", name="2.csv")
    spout_of(tmp_path, b"c,d,b,a\n3,4,2,1\n", name="3.csv")
    spout_of(tmp_path, awkward(1, 8, "\r\n")[0], name="4.csv.gz")
    spout = FileSpout(tmp_path, schema=TEXTS, ordered=True)
    assert read(spout).rows[8:10] == [{"a": "1", "b": "2", "c": "3"}] * 2
    assert_resumes_anywhere(spout, 40)


BAD = [
    (b"1", 'column "name" is missing'),
    (b"1,a,b", "the header has 2 cells and this record has 3"),
    (b'1,"a\nb",c', "spans several lines"),
    (b"x,a", 'column "id": "x" does not convert to int64'),
    (b"0x10,a", 'column "id"'),
    (b"9223372036854775808,a", 'column "id"'),
    (b"1,caf\xe9", 'column "name": the text is not UTF-8'),
    (b'1,"open', 'column "name": a quote opens'),
    (b'"1"2,a', 'column "id": a quote opens'),
    (b'1,"a\nb","open', "past the last column: a quote opens"),
]


@pytest.mark.parametrize("max_bytes", SIZES)
def test_a_bad_record_costs_that_record_alone(tmp_path, max_bytes, stream):
    data, lines = b"id,name\n", []
    for number, (record, _) in enumerate(BAD):
        lines.append(data.count(b"\n") + 1)
        data += record + b'\r\n%d,5" pipe\n%d,"q"\n' % (number, number)
    found = read(spout_of(tmp_path, data), max_bytes, stream=stream)
    assert found.rows == [{"id": number, "name": name} for number in range(len(BAD)) for name in ('5" pipe', "q")]
    assert found.bad == [(line, record) for line, (record, _) in zip(lines, BAD, strict=True)]
    for reason, (_, part) in zip(found.reasons, BAD, strict=True):
        assert part in reason


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_a_quote_that_never_closes_swallows_nothing(tmp_path, name):
    data = b'id,name\n0,"open\n' + b"".join(b"%d,a\n" % i for i in range(1, 20_000))
    found = read(spout_of(tmp_path, data, name=name, max_record_bytes=100), 30_000)
    assert found.bad == [(2, b'0,"open')]
    assert found.table["id"].to_pylist() == list(range(1, 20_000))
    assert found.lines[-1] == 20_001


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_damaged_text_gives_one_answer_at_any_chunk_size_and_loses_no_line(tmp_path, seed):
    rng = random.Random(seed)
    pieces = [b"a", b"b,", b",", b'"', b',"', b'",', b"\n", b"\n", b"\r\n", b"\r", b"\xff", b"\0", b"x" * 9]
    body = b"".join(rng.choices(pieces, k=500)) + b"\nz,z"
    spout = spout_of(tmp_path, b"a,b\n" + body, pa.schema(dict.fromkeys("ab", pa.string())), skip_empty_rows=False)
    found = read(spout)
    for max_bytes in (1, 37):
        other = read(spout, max_bytes)
        assert (other.rows, other.origins, other.rejected) == (found.rows, found.origins, found.rejected)
    lines = body.splitlines(keepends=True)
    starts = sorted([*found.lines, *(line for line, _ in found.bad), len(lines) + 2])
    texts = {start: b"".join(lines[start - 2 : end - 2]) for start, end in itertools.pairwise(starts)}
    for line, payload in found.bad:
        assert texts[line].rstrip(b"\r\n") == payload.rstrip(b"\r\n")
    for line, row in zip(found.lines, found.rows, strict=True):
        parsed = [cells for cells in csv.reader(io.StringIO(texts[line].decode(), ""), strict=True) if cells]
        assert parsed == [[cell or "" for cell in row.values()]]


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
@pytest.mark.parametrize("max_bytes", [50, 1 << 20])
def test_an_overlong_record_is_one_rejection_whatever_is_inside_it(tmp_path, name, max_bytes):
    long = b'2,"' + b'7,looks like a record ""\r\n' * 2000 + b'"'
    fits = b"3," + b"y" * 98
    data = b"id,name\n1,a\n" + long + b"\n" + fits + b"\r\n" + fits + b"y\r\n4,b"
    found = read(spout_of(tmp_path, data, name=name, max_record_bytes=100), max_bytes)
    assert [row["id"] for row in found.rows] == [1, 3, 4]
    assert found.bad == [(3, long[:100]), (2005, fits)]
    assert set(found.reasons) == {"the record is larger than the limit of 100 bytes"}


@pytest.mark.slow
def test_a_huge_record_is_not_held(tmp_path):
    path = tmp_path / "a.csv.gz"
    path.write_bytes(gzip.compress(b'id,name\n1,"') + gzip.compress(b"x" * (1 << 20)) * 64 + gzip.compress(b'"\n2,b\n'))
    read(spout_of(tmp_path, b"id,name\n1,a\n"))  # Compile first.
    tracemalloc.start()
    found = read(FileSpout(path, schema=ID_NAME, max_record_bytes=1 << 16))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found.rows, found.lines, len(found.bad)) == ([{"id": 2, "name": "b"}], [3], 1)
    assert peak < 16 << 20


@pytest.mark.slow
def test_many_bad_rows(tmp_path):
    records = [b"%d,a", b"x%d,a", b"%d", b"%d,\xff", b'%d,"a"b']
    data = b"id,name\n" + b"".join(records[i % 5] % i + b"\n" for i in range(50_000))
    found = read(spout_of(tmp_path, data))
    assert found.table["id"].to_pylist() == list(range(0, 50_000, 5))
    assert found.bad == [(i + 2, records[i % 5] % i) for i in range(50_000) if i % 5]


def test_types_are_checked_only_in_wanted_columns(tmp_path):
    spout = spout_of(tmp_path, b"id,name\nx,a\n1\n")
    assert read(spout, wanted=pa.schema({"name": pa.string()})).rows == [{"name": "a"}]
    nothing = read(spout, wanted=pa.schema([]))
    assert (nothing.lines, nothing.bad) == ([2], [(3, b"1")])


def test_na_and_empty_cells_are_null_unless_quoted_text(tmp_path):
    found = read(spout_of(tmp_path, b'id,name\nNA,NA\n,\n"NA","NA"\n"",""\n"1",null\n', skip_empty_rows=False))
    assert found.table.to_pydict() == {"id": [None] * 4 + [1], "name": [None, None, "NA", "", "null"]}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (b"id,nam", 'has no column "name". Did you mean "nam"'),
        (b"id:name", "give header= with its line or False, or delimiter="),
        (b'"id":"name"', "stray quote, if its delimiter= is ','"),
        (b"id,name,\xe9", "not UTF-8"),
        ("id,name".encode("utf-16-le"), 'encoding="utf-16-le"'),
    ],
)
def test_a_header_that_does_not_fit_is_an_error(tmp_path, header, message):
    with pytest.raises(ConnectorError, match=message):
        read(spout_of(tmp_path, header + b"\n1,a\n"))


@pytest.mark.parametrize("data", [b"", b"\xef\xbb\xbf", b"\n \r\n", b" ", b"id,name", b"id,name\n\n"])
def test_a_file_with_no_records(tmp_path, data):
    assert read(spout_of(tmp_path, data)).records == 0


def test_a_type_that_csv_cannot_fill_is_refused_at_once():
    with pytest.raises(TopologyError, match='column "tags"'):
        FileSpout("absent.csv", schema=pa.schema({"tags": pa.list_(pa.int8())}))


def test_a_value_that_contradicts_the_sample_is_rejected_and_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr("streamgpu.connectors.files.csv_format.SAMPLE_BYTES", 100)
    odd = [b"007,1.5,2024-01-01T00:00Z", b"2.5,1.5,", b"1,9007199254740993,", b"1,1,1700000000", b"n/a,1,"]
    data = b"n,x,t\n" + b"1,1.5,2024-01-01 10:00:00\n" * 1000 + b"\n".join(odd)
    found = read(spout_of(tmp_path, data, None))
    assert len(found.rows) == 1000
    assert [payload for _, payload in found.bad] == odd
    assert all("the schema was inferred" in reason for reason in found.reasons)


def test_flights(shared_data):
    table = read(FileSpout(shared_data / "flights" / "flights_2013_03.csv"), 300_000).table
    assert (len(table), pc.sum(table["dep_delay"]).as_py(), pc.count(table["dep_delay"]).as_py()) == (
        28_834,
        370_001,
        27_973,
    )
    assert len(table.group_by(["time_hour", "origin"]).aggregate([])) == 1_668


@pytest.mark.parametrize("name", ["flights_2013_03", "weather", "airports"])
@pytest.mark.slow
def test_inferred_tables_equal_duckdbs(shared_data, name):
    duckdb = pytest.importorskip("duckdb")
    path = shared_data / "flights" / f"{name}.csv"
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    database.execute("set timezone = 'UTC'")
    wanted = pa.table(database.sql("from read_csv(?, nullstr = 'NA', sample_size = -1)", params=[str(path)]))
    assert read(FileSpout(path, null_values=["NA"]), 300_000).table.equals(wanted)
