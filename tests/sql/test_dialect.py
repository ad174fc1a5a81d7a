import pytest

from benchmarks.jobs.flink.nexmark import QUERIES
from streamgpu.sql.dialect import parse
from streamgpu.sql.errors import SqlError, SqlText


def test_flinks_nexmark_parses():
    assert all(len(parse(SqlText(query))) == 1 for query in QUERIES.values())


@pytest.mark.parametrize(
    ("text", "line", "shown"),
    [
        ("SELECT a\nFROM t WHERE a > 1 b", 2, "FROM t WHERE a > 1 b\n                       ^"),
        ("SELECT a,\n  'open FROM t", 2, "'open FROM t\n    ^"),
    ],
)
def test_a_syntax_error_has_its_line_and_a_caret(text, line, shown):
    with pytest.raises(SqlError) as raised:
        parse(SqlText(text, "job.sql"))
    assert str(raised.value).endswith(f"job.sql:{line}:\n    {shown}")
