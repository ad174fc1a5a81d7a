"""The built-in scalar functions, by their names in Flink. docs/sql-functions.md lists them."""

from collections.abc import Iterable

from sqlglot import exp

from streamgpu.sql.errors import error, unknown, unsupported
from streamgpu.sql.functions import collections, conditions, json, maths, text, times
from streamgpu.sql.functions.signatures import SqlFunction

FUNCTIONS: dict[str, SqlFunction] = {
    name: function
    for group in (collections, conditions, json, maths, text, times)
    for name, function in group.FUNCTIONS.items()
}
_UNREPEATABLE = "CURRENT_WATERMARK", "RAND", "RAND_INTEGER", "UUID"
_AGGREGATES = "COUNT", "SUM", "AVG", "MIN", "MAX"
_MISSING = """ARRAY_EXCEPT ARRAY_INTERSECT ARRAY_REMOVE BIN DECODE ELT ENCODE FROM_BASE64 HEX INET_ATON INET_NTOA JSON
JSON_QUOTE JSON_UNQUOTE MAP_ENTRIES MAP_FROM_ARRAYS MAP_UNION PARSE_JSON PRINTF REGEXP_EXTRACT_ALL REGEXP_INSTR
SHA384 SHA512 STR_TO_MAP TO_BASE64 TRANSLATE TYPEOF UNHEX URL_DECODE URL_ENCODE"""
"""Flink's functions that we lack, which must not pass for misspellings."""


def find(call: exp.Expr, others: Iterable[str]) -> SqlFunction:
    """`others` are more names from which to suggest one."""
    name = call.name.upper()
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    if name in _UNREPEATABLE:
        raise unsupported(call, name, "It would give other rows when a job is restored, or when a row is retracted.")
    if name in _AGGREGATES:
        raise error(call, f"{name} is an aggregate, which cannot stand here.")
    if name in _MISSING.split():
        raise unsupported(call, name)
    raise unknown(call, "function", call.name, [*FUNCTIONS, *_AGGREGATES, *others])
