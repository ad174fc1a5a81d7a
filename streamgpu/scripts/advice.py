"""Says in SQL what an error advises in Python, since a connector's messages know only its arguments."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from streamgpu.core.errors import StreamError

_OPTIONS = {
    "encoding=": "'FORMAT.encoding'",
    "date_order=": "'FORMAT.date-order'",
    "decimal=": "'csv.decimal'",
    "delimiter=": "'csv.field-delimiter'",
    "header=": "'csv.header'",
    "null_values=": "'csv.null-literal'",
    "quoting=False": "'csv.disable-quote-character' = 'true'",
    "quoted_numbers=": "'json.quoted-numbers'",
    "if_exists=": "'sink.if-exists'",
    "late=": "'scan.late-rows'",
    ".rejected": "'scan.rejected.path'",
}
_START = "\nIn CREATE TABLE's options, "


@contextmanager
def advising_in_sql() -> Iterator[None]:
    """Add a line to an error that names arguments, with the option that stands for each."""
    try:
        yield
    except StreamError as problem:
        text = Exception.__str__(problem)
        named = [f"{ours} is {option}" for ours, option in _OPTIONS.items() if re.search(f" {re.escape(ours)}", text)]
        if named and _START not in text:
            problem.args = (f"{text}{_START}{', and '.join(named)}.",)
        raise
