"""One table, saved in the ways that people and spreadsheets save it."""

import csv
import datetime as dt
import gzip
import io
from decimal import Decimal

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import FileSpout
from streamgpu.core.errors import ConnectorError, TopologyError
from tests.connectors.files.driver import assert_resumes_anywhere, read

TABLE = pa.table(
    {
        "id": [9007199254740993, 2, 3, 4],
        "zip": ["02134", "10001", "94103", "60601"],
        "name": ["Zoë €", 'Paris, "TX"', "two\nlines;", None],
        "price": [1234.5, 0.25, None, -3.5],
        "day": [dt.date(2024, 1, 2), dt.date(2024, 2, 13), dt.date(1999, 9, 4), None],
        "at": [dt.datetime(2024, 1, 2, 0, 4, 5), dt.datetime(2024, 2, 13, 12), None, dt.datetime(2024, 5, 1, 23, 59)],
    }
)


def saved(header=TABLE.schema.names, day="%Y-%m-%d", time="T%H:%M:%S", price=str, **dialect):
    out = io.StringIO()
    writer = csv.writer(out, **{"lineterminator": "\n"} | dialect)
    writer.writerow(header)
    for row in TABLE.to_pylist():
        spell = {"price": price, "day": lambda value: value.strftime(day), "at": lambda at: at.strftime(day + time)}
        writer.writerow(None if value is None else spell.get(name, str)(value) for name, value in row.items())
    return out.getvalue()


def european(gap):
    return lambda value: f"{value:_}".replace(".", ",").replace("_", gap)


CLEAN = saved()
VARIANTS = {
    "clean": (CLEAN, {}),
    "byte-order mark": (CLEAN.encode("utf-8-sig"), {}),
    "utf-16": (saved(delimiter="\t", lineterminator="\r\n").encode("utf-16"), {}),
    "utf-16, big-endian": (("\ufeff" + CLEAN).encode("utf-16-be"), {}),
    "utf-16, unmarked": (CLEAN.encode("utf-16-le"), {"encoding": "utf-16-le"}),
    "utf-32, gzipped": (gzip.compress(CLEAN.encode("utf-32")), {}),
    "windows": (CLEAN.encode("cp1252"), {"encoding": "windows-1252"}),
    "old mac": (CLEAN.replace("\n", "\r"), {}),
    "mixed line ends": (CLEAN.replace("at\n", "at\r\r\n").replace(":05\n", ":05\r").replace(",\n", ",\r\n"), {}),
    "a hole": ("\0" * 70_000 + CLEAN, {}),
    "blank lines": ("\n \n" + saved(lineterminator="\n\r\n"), {}),
    "empty rows": (CLEAN + ",,,,,\n,,,,,\n", {}),
    "title": ("Sales, by day\n\n" + saved(delimiter=";"), {}),
    "padded title": ("Sales,,,,,\n,,,,,\n" + CLEAN, {}),
    "comments": ("# Exported: 2024-01-01\n# By: someone\n" + CLEAN, {}),
    "a table above": ("\n" + "a,b,c,d,e,f\n" + CLEAN, {"header": 3}),
    "excel's hint": ("sep=;\n" + saved(delimiter=";"), {}),
    "tabs": (saved(delimiter="\t"), {}),
    "bars, all quoted": (saved(delimiter="|", quoting=csv.QUOTE_ALL).replace('|""', "|"), {}),
    "another delimiter": (saved(delimiter="^"), {"delimiter": "^"}),
    "a delimiter at the end": (saved(lineterminator=",\n"), {}),
    "spaces in the header": (saved([f"{name} " for name in TABLE.schema.names]), {}),
    "spaces after commas": (saved(delimiter="^").replace("^", ", ").replace(', "', ',"').replace(',""', ', ""'), {}),
    "other nulls": (CLEAN.replace(",,", ",NULL,"), {"null_values": ["NULL"]}),
    "decimal commas": (saved(delimiter=";", price=european("")), {}),
    "thousands points": (saved(delimiter="\t", price=european(".")), {}),
    "thousands spaces": (saved(delimiter=";", price=european("\u00a0")), {}),
    "quoted decimal commas": (saved(price=european("")), {"decimal": ","}),
    "thousands commas": (saved(price=lambda value: f"{value:,}".replace("-", "\u2212")), {}),
    "whole numbers with a point": (CLEAN.replace("993,", "993.0,").replace("\n2,", "\n2.0,"), {}),
    "day first": (saved(day="%d/%m/%Y", time=" %H:%M:%S"), {}),
    "month first": (saved(day="%-m/%-d/%Y", time=" %-I:%M:%S %p"), {}),
    "dots": (saved(day="%d.%m.%Y", time=" %H:%M:%S"), {}),
    "year first": (saved(day="%Y/%m/%d", time=" %H:%M:%S"), {}),
    "month names": (saved(day="%a, %d %b %Y", time=" %H:%M:%S"), {}),
    "long month names": (saved(day="%B %-d, %Y", time=", %I:%M:%S%p"), {}),
    "short years": (saved(day="%m/%d/%y", time=" %H:%M:%S"), {"date_order": "mdy"}),
}


def spout_of(tmp_path, data, schema=None, **options):
    (tmp_path / "a.csv").write_bytes(data.encode() if isinstance(data, str) else data)
    return FileSpout(tmp_path / "a.csv", schema=schema, **options)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.slow
def test_a_variant_gives_the_clean_table_at_any_chunk_size_and_resumes(tmp_path, name, caplog):
    data, options = VARIANTS[name]
    for schema, max_bytes in ((None, 1 << 20), (TABLE.schema, 1)):
        spout = spout_of(tmp_path, data, schema, **options)
        found = read(spout, max_bytes)
        assert (found.rejected, found.table) == ([], TABLE)
        assert found.nbytes == spout.total_input_bytes()
    assert_resumes_anywhere(spout, 20)
    assert not caplog.text


def test_names_are_matched_in_any_case_and_lines_keep_their_numbers(tmp_path):
    header = [f" {name.upper()}\u00a0" for name in TABLE.schema.names]
    found = read(spout_of(tmp_path, ("Sales\n\n" + saved(header)).encode("utf-16"), TABLE.schema))
    assert (found.table, found.lines) == (TABLE, [4, 5, 6, 8])


def test_a_column_is_found_in_any_case_where_one_name_fits(tmp_path):
    sales = sg.Topology("case").spout("in", spout_of(tmp_path, "SHOP,PRICE,Id,ID\na,2,0,0\na,3,0,0\n"))
    assert sales.filter(sg.col("price") > 2).select("shop", "price").collect().to_pylist() == [
        {"shop": "a", "price": 3}
    ]
    totals = sales.key_by("shop").aggregate(total=sg.col("price").sum()).collect()
    assert totals.select(["shop", "total"]).to_pylist()[-1] == {"shop": "a", "total": 5}
    with pytest.raises(TopologyError, match=r'Did you mean "I[dD]"'):
        sales.select("id")


def test_a_file_with_no_header(tmp_path):
    rows = CLEAN.partition("\n")[2]
    assert read(spout_of(tmp_path, rows, TABLE.schema, header=False)).table == TABLE
    spout = spout_of(tmp_path, rows, header=False)
    assert read(spout).table == TABLE.rename_columns([f"column_{n}" for n in range(1, 7)])
    (name,), first = spout.partitions(), read(spout, 1).marks[0][0]
    assert spout.restore_positions({name: (first, False)})[name][0] == first


@pytest.mark.parametrize(
    ("data", "message", "options", "column"),
    [
        ("d\n01/02/2024\n", "date_order=", {"date_order": "dmy"}, [dt.date(2024, 2, 1)]),
        ("d\n01.02.2024\n", "date_order=", {"date_order": "mdy"}, [dt.date(2024, 1, 2)]),
        ("d\n13/02/24\n", "date_order=", {"date_order": "ymd"}, [dt.date(2013, 2, 24)]),
        ("d\n13/02/2024\n02/13/2024\n", "date_order=", {"schema": pa.schema({"d": pa.string()})}, None),
        ("k;n\na;1.234\n", "decimal=", {"decimal": ","}, [1234]),
        ("k;n\na;1,234\n", "decimal=", {"decimal": ","}, [1.234]),
        ('k,n\na,"1,234"\n', "decimal=", {"decimal": "."}, [1234]),
        ('k,n\na,"1,2"\n', "decimal=", {"decimal": "."}, ["1,2"]),
        ("n\n1,5\n2,25\n", 'decimal=","', {"decimal": ","}, [1.5, 2.25]),
        ("k,a;n\nx,y;1\n", "delimiter=", {"delimiter": ";"}, [1]),
        ("x,1\ny,2\n", "header=False", {"header": False}, [1, 2]),
        ("k,2023\ny,2\n", "header=1", {"header": 1}, [2]),
        ("Names\nSmith,Ann\nDoe,Bo\n", "line 1 or on line 2", {"header": 2}, ["Bo"]),
        ("\nBy,Ann\nk,m,n\na,b,1\nc,d,2\n", "line 2 or on line 3", {"header": 3}, [1, 2]),
        ("é\n1\n".encode("cp1252"), "encoding=", {"encoding": "cp1252"}, [1]),
    ],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(tmp_path, data, message, options, column):
    with pytest.raises(ConnectorError, match=message):
        spout_of(tmp_path, data)
    found = read(spout_of(tmp_path, data, **options))
    assert not found.rejected and found.table.columns[-1].to_pylist() == (column or data.split()[1:])


@pytest.mark.parametrize(
    ("type", "good", "value", "bad", "advice"),
    [
        (pa.date32(), "2024-01-02", dt.date(2024, 1, 2), "01/02/2024", "date_order="),
        (pa.date32(), "13/01/2024", dt.date(2024, 1, 13), "31/02/2024", "does not convert"),
        (pa.timestamp("s"), "1 Jan 2024 1:00 +01", dt.datetime(2024, 1, 1), "1 Jan 2024 13:00 PM", "does not convert"),
        (pa.int64(), "7", 7, "1.000", "decimal="),
        (pa.float64(), "7", 7, "1,234", "decimal="),
        (pa.float64(), "1,5", 1.5, "1.23,4", "does not convert"),
        (pa.float64(), "1.5", 1.5, "n/a", "null_values="),
        (pa.string(), "a", "a", "caf\udce9", 'encoding="cp1252"'),
    ],
)
def test_with_a_schema_a_doubtful_cell_is_rejected(tmp_path, type, good, value, bad, advice):
    data = f"k;v\na;{good}\nb;{bad}\n".encode(errors="surrogateescape")
    found = read(spout_of(tmp_path, data, pa.schema({"v": type})))
    assert (found.rows, [line for line, _ in found.bad]) == ([{"v": value}], [3])
    assert advice in found.reasons[0]


def test_what_only_looks_like_a_number_or_a_date_stays_text(tmp_path):
    row = {"ip": "10.0.0.1", "phone": "555 123 456", "version": "1.2.10", "code": "12-34-56", "id": "007"}
    found = read(spout_of(tmp_path, f"{';'.join(row)};x\n{';'.join(row.values())};1,5\n"))
    assert found.rows == [row | {"x": 1.5}]


def test_a_date_that_contradicts_the_sample_s_order_is_not_swapped(tmp_path, monkeypatch):
    for name in ("SAMPLE_BYTES", "SPELLING_BYTES"):
        monkeypatch.setattr(f"streamgpu.connectors.files.csv_format.{name}", 100)
    found = read(spout_of(tmp_path, "d\n" + "13/01/2024\n" * 1000 + "01/13/2024\n"))
    assert (len(found.rows), found.bad) == (1000, [(1002, b"01/13/2024")])


@pytest.mark.parametrize(
    ("data", "schema", "warning"),
    [
        ("a,b\nx,1\nTotal,1\n", None, "row of totals"),
        ("a\n1\n2\n3\nNULL\n", None, "null_values="),
        ("a,b\nUS,1\nNA,2\nNA,3\n", pa.schema({"a": pa.string()}), "null_values=[]"),
        ("a\n45293\n", pa.schema({"a": pa.timestamp("s")}), "not a spreadsheet's dates"),
    ],
)
def test_what_may_not_be_meant_gets_a_warning(tmp_path, caplog, data, schema, warning):
    spout = spout_of(tmp_path, data, schema)
    assert len(read(spout, 1).rows) == len(read(spout).rows) == data.count("\n") - 1
    assert caplog.text.count(warning) == 1


def test_na_is_kept_when_asked_and_an_empty_code_is_no_cause_to_warn(tmp_path, caplog):
    assert read(spout_of(tmp_path, "a\nUS\nNA\n", null_values=[])).table["a"].to_pylist() == ["US", "NA"]
    assert read(spout_of(tmp_path, "a,b\nUS,NA\n,2\n")).rows == [{"a": "US", "b": None}, {"a": None, "b": 2}]
    assert not caplog.text


def test_na_is_text_in_an_inferred_column_of_text_unless_the_writer_quotes_all_its_text(tmp_path):
    assert read(spout_of(tmp_path, "a,b\nNA,NA\nUS,1\n")).rows == [{"a": "NA", "b": None}, {"a": "US", "b": 1}]
    assert read(spout_of(tmp_path, '"a"\nNA\n"NA"\n"US"\n')).table["a"].to_pylist() == [None, "NA", "US"]


def test_a_fraction_that_a_float_would_round_is_inferred_as_a_decimal(tmp_path):
    found = read(spout_of(tmp_path, "a,b\n1234567890123456.78,0.30000000000000004\n1.5,1.5\n"))
    assert found.table.to_pydict() == {"a": [Decimal("1234567890123456.78"), Decimal("1.5")], "b": [0.1 + 0.2, 1.5]}


def test_a_repeated_name_is_numbered(tmp_path):
    assert read(spout_of(tmp_path, "a,a,a_1,a\n1,2,3,4\n")).rows == [{"a": 1, "a_2": 2, "a_1": 3, "a_3": 4}]


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize("max_bytes", [1, 1 << 20])
def test_two_stray_quotes_swallow_no_rows(tmp_path, delimiter, max_bytes):
    names = ['"red shoes', "hat", '27"', "bag"]
    data = "".join(f"{n},{name},x\n" for n, name in [("n", "name"), *enumerate(names)]).replace(",", delimiter)
    with pytest.raises(ConnectorError, match=r"a\.csv:2 .*quoting=False"):
        read(spout_of(tmp_path, data), max_bytes)
    assert read(spout_of(tmp_path, data, quoting=False), max_bytes).table["name"].to_pylist() == names
    assert read(spout_of(tmp_path, data, quoting=True), max_bytes).table["n"].to_pylist() == [0, 3]


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "type", "option"),
    [
        ("k,v\na,13/02/2024\nb,01/02/2024\n", "k,v\na,02/13/2024\nb,01/02/2024\n", pa.date32(), "date_order="),
        ("k;v\na;1,5\nb;1.234\n", "k,v\na,1.5\nb,1.234\n", pa.float64(), "decimal="),
        ("k;v\na;1,5\nb;1,234\n", "k;v\na;1.5\nb;1,234\n", pa.float64(), "decimal="),
    ],
)
def test_files_may_differ_in_spelling_unless_they_read_one_cell_in_two_ways(
    tmp_path, first, second, type, option, given
):
    schema = pa.schema({"v": type}) if given else None
    for name, text in {"a.csv": first, "b.csv": second}.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ConnectorError, match=rf"(?=.*a\.csv)(?=.*b\.csv).*{option}"):
        read(FileSpout(tmp_path, schema=schema))
    for name, text in {"a.csv": first, "b.csv": second}.items():
        (tmp_path / name).write_text(text.partition("\nb")[0])
    one, other = read(FileSpout(tmp_path, schema=schema)).table["v"].to_pylist()
    assert one == other in (1.5, dt.date(2024, 2, 13))


def test_rows_above_the_header_are_not_passed_over(tmp_path):
    with pytest.raises(ConnectorError, match="header="):
        read(spout_of(tmp_path, "1,2\na,b\n3,4\n", pa.schema({"a": pa.int64()})))


def test_a_character_that_cannot_be_decoded_costs_its_record(tmp_path):
    for data, encoding in (
        (b"a\nx\n\x81\ny\n", "cp1252"),
        ("a\nx\n\ud800\ny\n".encode("utf-16", "surrogatepass"), None),
    ):
        found = read(spout_of(tmp_path, data, encoding=encoding))
        assert (found.table["a"].to_pylist(), found.bad[0][0]) == (["x", "y"], 3)


def test_an_encoding_can_be_added_on_resuming_only_if_it_changes_nothing_read(tmp_path):
    data, schema = "a\nx\né\né\n".encode("cp1252"), pa.schema({"a": pa.string()})
    marks = read(spout_of(tmp_path, data, schema), 1).marks
    mended = FileSpout(tmp_path / "a.csv", schema=schema, encoding="cp1252")
    assert read(mended, position=marks[0][0]).rows == [{"a": "é"}] * 2
    with pytest.raises(ConnectorError, match="begun with encoding=None"):
        read(mended, position=marks[1][0])


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "base64"},
        {"delimiter": "::"},
        {"header": -1},
        {"decimal": "comma"},
        {"date_order": "%d/%m"},
        {"null_values": "NULL"},
        {"quoted_numbers": True},
        {"follow": True, "header": 2},
    ],
)
def test_mistakes_in_the_options(options):
    with pytest.raises(TopologyError, match=next(iter(options))):
        FileSpout("a.csv", schema=TABLE.schema, **options)


@pytest.mark.parametrize("text", ['a,b\n1,"red shoes\n2,hat\n3,27"\n', 'a,b,c\n1,"red shoes,5\r\n2,27",7\r\n'])
def test_two_stray_quotes_do_not_swallow_numbered_rows(tmp_path, text):
    (path := tmp_path / "a.csv").write_text(text)
    with pytest.raises(ConnectorError, match="quoting=False"):
        read(FileSpout(path))
    assert len(read(FileSpout(path, quoting=False)).rows) == text.count("\n") - 1
    path.write_text('a,b\n1,"12 High St\nLeeds, UK"\n')
    assert read(FileSpout(path)).rows == [{"a": 1, "b": "12 High St\nLeeds, UK"}]


def test_a_column_of_amounts_is_text_with_a_warning(tmp_path, caplog):
    (path := tmp_path / "a.csv").write_text("price,rate,name\n$1234.5,5%,a\n-€7,12.5%,b\n")
    assert read(FileSpout(path)).table["price"].to_pylist() == ["$1234.5", "-€7"]
    assert caplog.text.count("has amounts such as") == 2


def test_an_empty_row_may_be_padded_or_quoted(tmp_path):
    (path := tmp_path / "a.csv").write_text('a,b\nx,1\n , \n"",""\n"",\n')
    assert read(FileSpout(path)).rows == [{"a": "x", "b": 1}, {"a": "", "b": None}]
    texts = read(FileSpout(path, schema=pa.schema({"a": pa.string(), "b": pa.string()})))
    assert texts.table["b"].to_pylist() == ["1", "", None]


def test_a_spreadsheets_day_and_time_is_not_read_as_1970(tmp_path):
    (path := tmp_path / "a.csv").write_text("t\n45335.5\n")
    [reason] = read(FileSpout(path, schema=pa.schema({"t": pa.timestamp("ms")}))).reasons
    assert "spreadsheet's count of days" in reason
