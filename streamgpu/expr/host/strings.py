"""Regular expressions on Arrow, which wants groups named for one function and numbered for another."""

import itertools
import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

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
    names = group_names(pattern)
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


def extractor(pattern: str, numbers: Sequence[int], type: pa.DataType) -> _Function:
    """The function gives a struct of the groups with these numbers."""
    return partial(by_distinct, partial(_extract, pattern=_numbered(pattern, numbers), numbers=numbers, type=type))


def group_spans(texts: pa.Array, pattern: str) -> NDArray[np.int64]:
    """Return an offset and a length for each group from 0, and each text. Both are -1 if the group has no part."""
    count = 1 + len(group_names(pattern))
    found = pc.extract_regex_span(texts, _numbered(pattern, range(count)))
    spans = np.full((count, len(texts), 2), -1)
    for number in range(count):
        group = pc.struct_field(found, f"g{number}")
        spans[number, np.asarray(group.is_valid())] = np.asarray(group.flatten()).reshape(-1, 2)
    return spans


def _numbered(pattern: str, wanted: Sequence[int]) -> str:
    """Name the wanted groups g0, g1 and so on. The others capture nothing."""
    numbers = itertools.count(1)

    def rename(token: re.Match[str]) -> str:
        if token["group"] is None:
            return token[0]
        return f"(?P<g{number}>" if (number := next(numbers)) in wanted else "(?:"

    named = _TOKEN.sub(rename, pattern)
    return f"(?P<g0>{named})" if 0 in wanted else named


def _extract(array: pa.Array, pattern: str, numbers: Sequence[int], type: pa.DataType) -> pa.Array:
    found = pc.extract_regex(array, pattern)
    groups = [pc.struct_field(found, f"g{number}") for number in numbers]
    if any(pc.any(pc.equal(pc.binary_length(group), 0)).as_py() for group in groups):
        # A group that took no part in the match is given as empty, and only its span shows that it is null.
        spans = pc.extract_regex_span(array, pattern)
        took_part = (pc.struct_field(spans, f"g{number}").is_valid() for number in numbers)
        groups = [pc.if_else(took, group, None) for took, group in zip(took_part, groups, strict=True)]
    return pa.StructArray.from_arrays(groups, type.names, mask=array.is_null()).cast(type)


def group_names(pattern: str) -> list[str | None]:
    """Check the pattern, and return the name of each of its groups."""
    return [token["name"] for token in _TOKEN.finditer(checked(pattern)) if token["group"]]
