"""Rewrites numbers and dates as people spell them into the plain forms that the decoders read.

A value is rewritten only if it can mean one thing. Any other is left as it is, or made unreadable, and so rejected.
"""

import pyarrow as pa
import pyarrow.compute as pc

DATE_ORDERS = ("dmy", "mdy", "ymd")
UNSURE = "?"
"""In place of a decimal mark: a point is one, unless it may as well separate thousands."""
DATE_ADVICE = 'give date_order="dmy" or "mdy" to say whether the day or the month comes first'
DECIMAL_ADVICE = 'give decimal="," or "." to say which mark starts a fraction'

_GAPS = "'\u2019\u00a0\u202f"
_MAYBE_THOUSANDS = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_CENTURY_TURNS_AT = "69"  # As in POSIX.
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
_TIME = (
    r"(?:(?:t|,? +)(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?)[ \x{202f}]?(?P<half>[ap]m)?"
    r" ?(?P<zone>z|utc|gmt|[-+]\d\d(?::?\d\d)?)?)?"
)
_PARTS = {"d": r"(?P<d>\d\d?)", "m": r"(?P<m>\d\d?)", "n": r"(?P<m>[a-z]{3,9})\.?", "Y": r"(?P<y>\d{4})"}
_PARTS |= {"D": r"(?P<d>\d\d)", "M": r"(?P<m>\d\d)", "y": r"(?P<y>\d\d)", "o": r"(?P<d>\d\d?)(?:st|nd|rd|th)?"}
# Each is the order of the parts, and what separates them.
_CLEAR = [("Ymd", "[-/]"), ("onY", "(?:[-/]|[.,]? )"), ("noY", "(?:[-/]|,? )")]
_BY_ORDER = {"dmy": [("dmY", "[-/.]")], "mdy": [("mdY", "[-/.]")], "ymd": []}
_SHORT_YEARS = {
    "dmy": [("dmy", "/"), ("DMy", "[-.]"), ("dny", "[-/ ]")],
    "mdy": [("mdy", "/"), ("MDy", "[-.]"), ("dny", "[-/ ]")],
    "ymd": [("ymd", "/"), ("yMD", "[-.]"), ("ynd", "[-/ ]")],
}
_NEEDS_ORDER = r"(?i)^\s*(?:\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d?-[a-z]{3}-\d\d)(?:$|[ ,t]+\d\d?:\d\d)"


def _number(mark: str, spaces: bool) -> str:
    gap = f"[{',' if mark == '.' else '.'}{_GAPS}{' ' * spaces}]"
    return rf"^[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:{gap}\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?$"


def _tidied(cells: pa.Array) -> pa.Array:
    return pc.replace_substring(pc.utf8_trim_whitespace(cells), "\u2212", "-")


def plain_numbers(cells: pa.Array, mark: str | None, *, spaces: bool) -> pa.Array:
    """`mark` starts a fraction. `spaces` lets plain ones separate thousands, though a telephone number has them too."""
    cells = _tidied(cells)
    if mark is None:
        return cells
    if mark == UNSURE:
        return pc.if_else(pc.match_substring_regex(cells, _MAYBE_THOUSANDS), UNSURE, cells)
    plain = pc.replace_substring_regex(cells, f"[{',' if mark == '.' else '.'}{_GAPS} ]", "")
    if mark == ".":
        return pc.if_else(pc.match_substring_regex(cells, _number(mark, spaces)), plain, cells)
    others = pc.if_else(pc.match_substring(cells, "."), UNSURE, cells)
    return pc.if_else(
        pc.match_substring_regex(cells, _number(mark, spaces)), pc.replace_substring(plain, ",", "."), others
    )


def shown_marks(cells: pa.Array) -> set[str] | None:
    """Return the decimal marks that some cell can only be read with, or None if most are no numbers."""
    cells = _tidied(pc.unique(cells).drop_null())
    point, comma = (pc.match_substring_regex(cells, _number(mark, True)) for mark in ".,")
    if 2 * pc.or_(point, comma).true_count < len(cells):
        return None
    return {
        mark for mark, only in ((".", pc.and_not(point, comma)), (",", pc.and_not(comma, point))) if only.true_count
    }


def needs_mark(cells: pa.Array) -> pa.Array:
    """Whether each would be a number, given the right decimal mark."""
    cells = _tidied(cells)
    either = pc.match_substring_regex(cells, f"{_number('.', True)}|{_number(',', True)}")
    return pc.and_(either, pc.match_substring_regex(cells, rf"[,{_GAPS}]|\d \d|\.\d\d\d(?:\.|$)")).fill_null(False)


def needs_order(cells: pa.Array) -> pa.Array:
    """Whether each would be a date, given the right order."""
    return pc.match_substring_regex(cells, _NEEDS_ORDER).fill_null(False)


def shown_order(cells: pa.Array) -> str | None:
    """Return the order of day and month, if a number over 12 shows it and none contradicts it."""
    parts = pc.extract_regex(pc.unique(cells), r"^\s*(?P<dmy>\d\d?)[-/.](?P<mdy>\d\d?)[-/.]\d{4}").drop_null()
    shown = [order for order in ("dmy", "mdy") if (pc.max(parts.field(order).cast(pa.int8())).as_py() or 0) > 12]
    return shown[0] if len(shown) == 1 else None


def iso_times(cells: pa.Array, order: str | None, *, short_years: bool) -> pa.Array:
    """Only the spelling is changed: whether there is such a day is for the decoder to say."""
    encoded = pc.dictionary_encode(cells)
    result = encoded.dictionary
    text = pc.ascii_lower(pc.utf8_trim_whitespace(result))
    forms = [*_CLEAR, *(_BY_ORDER[order] + _SHORT_YEARS[order] * short_years if order else [])]
    for parts, between in forms:
        found = pc.extract_regex(text, f"^{_WEEKDAY}{between.join(_PARTS[part] for part in parts)}{_TIME}$")
        if found.null_count < len(found):
            written = _iso(found.drop_null())
            result = pc.coalesce(pc.replace_with_mask(result, found.is_valid(), written), result)
    return result.take(encoded.indices)


def _iso(found: pa.StructArray) -> pa.Array:
    """Null where a month's name or an hour is no such thing."""
    year, month, day, hour, rest, half, zone = map(found.field, ["y", "m", "d", "hour", "rest", "half", "zone"])
    if len(year[0].as_py()) == 2:
        year = _joined(pc.if_else(pc.less(year, _CENTURY_TURNS_AT), "20", "19"), year)
    if month[0].as_py().isalpha():
        names = {name[:size]: number for number, name in enumerate(_MONTHS, 1) for size in (3, 9)} | {"sept": 9}
        month = pa.array(names.values()).take(pc.index_in(month, pa.array(names.keys())))
    untimed = pc.equal(hour, "")
    hours = pc.if_else(untimed, "0", hour).cast(pa.int64())
    of_half = pc.add(pc.if_else(pc.equal(hours, 12), 0, hours), pc.if_else(pc.equal(half, "pm"), 12, 0))
    hours = pc.if_else(pc.equal(half, ""), hours, pc.if_else(pc.greater(hours, 12), None, of_half))
    time = _joined("T", _padded(hours), rest, pc.if_else(pc.ascii_is_alpha(zone), "Z", zone))
    return _joined(year, "-", _padded(month), "-", _padded(day), pc.if_else(untimed, "", time))


def _joined(*parts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")


def _padded(numbers: pa.Array) -> pa.Array:
    return pc.ascii_lpad(numbers.cast(pa.string()), 2, "0")
