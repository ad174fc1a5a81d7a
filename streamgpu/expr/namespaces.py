"""The functions under an expression's `.str`, `.dt` and `.list`."""

import re
from typing import TYPE_CHECKING

from streamgpu.core.location import mistake
from streamgpu.core.time import Duration, format_duration, parse_duration
from streamgpu.expr.arguments import check, check_choice

if TYPE_CHECKING:
    from streamgpu.expr.api import Expr

CALENDAR_PERIOD = re.compile(r"([1-9][0-9]{0,5})(mo|q|y)")


class StringFunctions:
    """Regular expressions are in RE2's syntax."""

    def __init__(self, expr: "Expr") -> None:
        self._call = expr._call

    def len_bytes(self) -> "Expr":
        return self._call("str.len_bytes")

    def len_chars(self) -> "Expr":
        """The number of code points."""
        return self._call("str.len_chars")

    def starts_with(self, prefix: "str | Expr") -> "Expr":
        return self._call("str.starts_with", prefix)

    def ends_with(self, suffix: "str | Expr") -> "Expr":
        return self._call("str.ends_with", suffix)

    def contains(self, pattern: str, *, literal: bool = False) -> "Expr":
        return self._call("str.contains", pattern=check("pattern", pattern, str), literal=literal)

    def slice(self, offset: "int | Expr", length: "int | Expr | None" = None) -> "Expr":
        """In code points. A negative offset counts from the end; with no length, the rest is taken."""
        if isinstance(length, int) and length < 0:
            raise mistake(f"length={length} must be zero or more.")
        return self._call("str.slice", offset) if length is None else self._call("str.slice", offset, length)

    def to_lowercase(self) -> "Expr":
        return self._call("str.to_lowercase")

    def to_uppercase(self) -> "Expr":
        return self._call("str.to_uppercase")

    def strip_chars(self, characters: str | None = None) -> "Expr":
        """Remove these characters, or else whitespace, from both ends."""
        if characters is None:
            return self._call("str.strip_chars")
        return self._call("str.strip_chars", characters=check("characters", characters, str))

    def replace(self, pattern: str, value: str, *, literal: bool = False) -> "Expr":
        """Replace the first match. In `value`, `$1` or `${name}` is a group and `$$` a dollar sign."""
        pattern, value = check("pattern", pattern, str), check("value", value, str)
        return self._call("str.replace", pattern=pattern, value=value, literal=literal)

    def replace_all(self, pattern: str, value: str, *, literal: bool = False) -> "Expr":
        pattern, value = check("pattern", pattern, str), check("value", value, str)
        return self._call("str.replace_all", pattern=pattern, value=value, literal=literal)

    def extract(self, pattern: str, group_index: int = 1) -> "Expr":
        """A group of the first match, or null. Group 0 is the whole match."""
        pattern, group_index = check("pattern", pattern, str), int(check("group_index", group_index, int))
        return self._call("str.extract", pattern=pattern, group_index=group_index)

    def split(self, by: str) -> "Expr":
        """A list of the parts between occurrences of `by`, which is not a regular expression."""
        if not check("by", by, str):
            raise mistake("split needs a separator that is not empty.")
        return self._call("str.split", by=by)

    def to_datetime(
        self, format: str | None = None, *, time_unit: str = "us", time_zone: str | None = None, strict: bool = True
    ) -> "Expr":
        """Read ISO 8601, or `format`. Text with no offset is a wall-clock time in `time_zone`, or else in UTC."""
        return self._call(
            "str.to_datetime",
            format=None if format is None else check("format", format, str),
            time_unit=check_choice("time_unit", time_unit, ("s", "ms", "us", "ns")),
            time_zone=None if time_zone is None else check("time_zone", time_zone, str),
            strict=strict,
        )


class TimeFunctions:
    """Fields are those of the wall clock in the timestamp's own zone."""

    def __init__(self, expr: "Expr") -> None:
        self._call = expr._call

    def year(self) -> "Expr":
        return self._call("dt.year")

    def month(self) -> "Expr":
        return self._call("dt.month")

    def day(self) -> "Expr":
        return self._call("dt.day")

    def hour(self) -> "Expr":
        return self._call("dt.hour")

    def minute(self) -> "Expr":
        return self._call("dt.minute")

    def second(self) -> "Expr":
        return self._call("dt.second")

    def weekday(self) -> "Expr":
        """Monday is 1 and Sunday 7."""
        return self._call("dt.weekday")

    def ordinal_day(self) -> "Expr":
        """The day of the year, from 1."""
        return self._call("dt.ordinal_day")

    def date(self) -> "Expr":
        return self._call("dt.date")

    def truncate(self, every: Duration) -> "Expr":
        """Round down to a duration, or to months ("1mo"), quarters ("1q") or years ("1y"). Weeks start on Monday."""
        if not (isinstance(every, str) and CALENDAR_PERIOD.fullmatch(every)):
            every_us = parse_duration(every, "every")
            every = every.strip() if isinstance(every, str) else format_duration(every_us)
        return self._call("dt.truncate", every=every)

    def epoch(self, time_unit: str = "us") -> "Expr":
        """Whole units since 1970, rounded down: "ns", "us", "ms", "s" or "d"."""
        return self._call("dt.epoch", time_unit=check_choice("time_unit", time_unit, ("ns", "us", "ms", "s", "d")))

    def convert_time_zone(self, time_zone: str) -> "Expr":
        """The same instant, on another zone's clock."""
        return self._call("dt.convert_time_zone", time_zone=check("time_zone", time_zone, str))

    def strftime(self, format: str) -> "Expr":
        return self._call("dt.strftime", format=check("format", format, str))


class ListFunctions:
    """For lists of any length, and for vectors."""

    def __init__(self, expr: "Expr") -> None:
        self._call = expr._call

    def len(self) -> "Expr":
        return self._call("list.len")

    def get(self, index: int, *, null_on_oob: bool = False) -> "Expr":
        """An element. A negative index counts from the end. A list too short is an error, or else gives null."""
        if abs(check("index", index, int)) >= 1 << 62:
            raise mistake(f"index={index} is beyond any list.")
        return self._call("list.get", index=int(index), null_on_oob=bool(null_on_oob))
