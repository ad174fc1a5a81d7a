"""Regular expressions on Arrow, which wants groups named for one function and numbered for another."""

import re
from collections.abc import Callable
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.expr.errors import ExpressionError

_Function = Callable[[pa.Array], pa.Array]

# Quoted text, escapes and classes are matched only so that a parenthesis within them is passed over.
_TOKEN = re.compile(
    r"\\Q.*?(?:\\E|$)|\\.|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]|(?P<group>\((?:\?P?<(?P<name>\w+)>|(?!\?)))", re.DOTALL
)
_REFERENCE = re.compile(r"\$(?:\$|\{(\w+)\}|(\d+|[A-Za-z_]\w*))|\\")
_MAX_GROUP = 9
_SAMPLE_ROWS = 512


def concatenate(left: pa.Array, right: pa.Array) -> pa.Array:
    return join([left, right])


def join(parts: list[pa.Array]) -> pa.Array:
    return pc.binary_join_element_wise(*parts, pa.scalar("", pa.large_string()))


def by_distinct(function: _Function, array: pa.Array) -> pa.Array:
    """Call a costly function once for each distinct value, if the first rows repeat themselves, as a log's URLs do."""
    if len(array) < 2 * _SAMPLE_ROWS or 4 * len(array[:_SAMPLE_ROWS].unique()) > 3 * _SAMPLE_ROWS:
        return function(array)
    encoded = array.dictionary_encode()
    return function(encoded.dictionary).take(encoded.indices)


def checked(pattern: str) -> str:
    try:
        pc.match_substring_regex(pa.array([""]), pattern)
    except pa.ArrowInvalid as error:
        raise ExpressionError(f"{error}. For plain text, use literal=True") from None
    return pattern


def replacer(pattern: str, value: str, literal: bool, every: bool) -> _Function:
    if literal and pattern:  # With an empty one, Arrow never ends.
        return partial(pc.replace_substring, pattern=pattern, replacement=value, max_replacements=None if every else 1)
    names = _group_names(checked(pattern))
    shift = 0 if every else 2

    def translate(reference: re.Match[str]) -> str:
        group = reference[1] or reference[2]
        if group is None:
            return "\\\\" if reference[0] == "\\" else "$"
        number = int(group) if group.isdecimal() else names.index(group) + 1 if group in names else None
        if number is None or number > len(names):
            raise ExpressionError(f"the pattern has no group {reference[0]}. For a dollar sign, write $$")
        if number + shift > _MAX_GROUP:
            raise ExpressionError(f"only the first {_MAX_GROUP - shift} groups can be used in the replacement")
        return f"\\{number + shift}"

    replacement = value.replace("\\", "\\\\") if literal else _REFERENCE.sub(translate, value)
    if not every:
        # Arrow's own limit matches again within the match alone, which is wrong for anchors and \b.
        pattern, replacement = rf"\A((?s:.*?))({pattern})", rf"\1{replacement}"
    return partial(by_distinct, partial(pc.replace_substring_regex, pattern=pattern, replacement=replacement))


def extractor(pattern: str, group_index: int) -> _Function:
    groups = len(_group_names(checked(pattern)))
    if not 0 <= group_index <= groups:
        raise ExpressionError(f"the pattern has no group {group_index}. Put parentheses round the part that you want")
    numbers = iter(range(1, groups + 1))

    def rename(token: re.Match[str]) -> str:
        if token["group"] is None:
            return token[0]
        return "(?P<wanted>" if next(numbers) == group_index else "(?:"

    named = _TOKEN.sub(rename, pattern)
    return partial(by_distinct, partial(_extract, pattern=named if group_index else f"(?P<wanted>{named})"))


def _extract(array: pa.Array, pattern: str) -> pa.Array:
    found = pc.struct_field(pc.extract_regex(array, pattern), 0)
    if pc.any(pc.equal(pc.binary_length(found), 0)).as_py():
        # A group that took no part in the match is given as empty, and only its span shows that it is null.
        return pc.if_else(pc.struct_field(pc.extract_regex_span(array, pattern), 0).is_valid(), found, None)
    return found


def _group_names(pattern: str) -> list[str | None]:
    return [token["name"] for token in _TOKEN.finditer(pattern) if token["group"]]
