"""The functions of text."""

import re
from functools import partial

from streamgpu.expr.api import Expr, lit
from streamgpu.expr.errors import ExpressionError
from streamgpu.kernels.lang import INT_MAX
from streamgpu.sql.functions.signatures import ANY, FIXED_INTEGER, FIXED_TEXT, INTEGER, TEXT, SqlFunction
from streamgpu.sql.operands import Operand, choice, null_unless, operation
from streamgpu.sql.types import STRING

_LONGEST = 1 << 16
"""The most characters that padding makes, and the most copies that REPEAT does."""
_SPACE = lit(" ")
_SCHEME = "[A-Za-z][A-Za-z0-9+.-]*"
_URL_PARTS = {
    "PROTOCOL": f"^({_SCHEME}):",
    "AUTHORITY": f"^{_SCHEME}://([^/?#]*)",
    "USERINFO": f"^{_SCHEME}://([^/?#@]*)@",
    "HOST": rf"^{_SCHEME}://(?:[^/?#@]*@)?(\[[^\]]*\]|[^/?#:]*)",
    "PATH": f"^{_SCHEME}:(?://[^/?#]*)?([^?#]*)",
    "FILE": f"^{_SCHEME}:(?://[^/?#]*)?([^#]*)",
    "QUERY": rf"^{_SCHEME}:[^?#]*\?([^#]*)",
    "REF": f"^{_SCHEME}:[^#]*#(.*)",
}


def _concat(*parts: Expr) -> Expr:
    return operation("concat", *parts)


def _substring(text: Expr, position: Expr | int, length: Expr | int = INT_MAX) -> Expr:
    return operation("substring", text, lit(position), lit(length))


def _right(text: Expr, count: Expr) -> Expr:
    return text.str.slice((text.str.len_chars() - count.clip(0)).clip(0))


def _locate(part: Expr, text: Expr, position: Expr | int = 1) -> Expr:
    return operation("locate", part, text, lit(position))


def _trim(sides: tuple[str, ...], text: Expr, characters: Expr = _SPACE) -> Expr:
    for side in sides:
        text = operation(side, text, characters)
    return text


def _overlay(text: Expr, part: Expr, position: Expr, length: Expr | None = None) -> Expr:
    """As Flink has it: a position outside the text changes nothing, and a length below 1 drops the rest."""
    length = part.str.len_chars() if length is None else length
    rest = text.str.slice(position - 1 + length, choice([length > 0], [lit(INT_MAX), lit(0)]))
    is_outside = (position < 1) | (position > text.str.len_chars())
    return choice([is_outside], [text, _concat(text.str.slice(0, position - 1), part, rest)])


def _bounded(name: str, count: int) -> int:
    if count > _LONGEST:
        raise ExpressionError(f"{name} takes a number of at most {_LONGEST:,}.")
    return max(count, 0)


def _pad(name: str, text: Expr, length: int, padding: str) -> Expr:
    if length < 0 or not padding:
        raise ExpressionError(f"{name} needs a length that is not negative, and padding that is not empty.")
    filling = lit((padding * (_bounded(name, length) // len(padding) + 1))[:length])
    parts = filling.str.slice(0, length - text.str.len_chars()), text.str.slice(0, length)
    return _concat(*parts if name == "LPAD" else parts[::-1])


def _separator(separator: str) -> str:
    if not separator:
        raise ExpressionError("The separator cannot be empty.")
    return separator


def _split(text: Expr, separator: str) -> Expr:
    """An empty text has no pieces."""
    return text.str.split(_separator(separator)).list.slice(0, choice([text == ""], [lit(0), lit(INT_MAX)]))


def _parse_url(url: Expr, part: str, key: str | None = None) -> Expr:
    if part not in _URL_PARTS or (key is not None and part != "QUERY"):
        raise ExpressionError(f"The parts of a URL are {', '.join(_URL_PARTS)}, and only QUERY takes a key.")
    found = url.str.extract(_URL_PARTS[part])
    return found if key is None else found.str.extract(f"(?:&|^){re.escape(key)}=([^&]*)")


def _is_spelt(pattern: str, value: Operand) -> Expr:
    return value.cast(STRING).str.contains(f"^(?:{pattern})$").fill_null(False)


def _sha2(text: Expr, bits: int) -> Expr:
    if bits not in (224, 256):
        raise ExpressionError("SHA2 is supported with 224 or 256 bits.")
    return operation(f"sha{bits}", text)


def _texts(values: tuple[Operand, ...]) -> list[Expr]:
    return [value.cast(STRING) for value in values]


FUNCTIONS = {
    "CONCAT": SqlFunction(lambda *values: _concat(*_texts(values)), ANY, variadic=True),
    "CONCAT_WS": SqlFunction(lambda by, *values: operation("concat_ws", by, *_texts(values)), TEXT, ANY, variadic=True),
    **dict.fromkeys(("CHAR_LENGTH", "CHARACTER_LENGTH"), SqlFunction(lambda text: text.str.len_chars(), TEXT)),
    "UPPER": SqlFunction(lambda text: text.str.to_uppercase(), TEXT),
    "LOWER": SqlFunction(lambda text: text.str.to_lowercase(), TEXT),
    "INITCAP": SqlFunction(partial(operation, "initcap"), TEXT),
    "BTRIM": SqlFunction(partial(_trim, ("ltrim", "rtrim")), TEXT, TEXT, optional=1),
    "LTRIM": SqlFunction(partial(_trim, ("ltrim",)), TEXT, TEXT, optional=1),
    "RTRIM": SqlFunction(partial(_trim, ("rtrim",)), TEXT, TEXT, optional=1),
    **dict.fromkeys(("SUBSTRING", "SUBSTR"), SqlFunction(_substring, TEXT, INTEGER, INTEGER, optional=1)),
    "LEFT": SqlFunction(lambda text, count: text.str.slice(0, count), TEXT, INTEGER),
    "RIGHT": SqlFunction(lambda text, count: null_unless(count.is_not_null(), _right(text, count)), TEXT, INTEGER),
    **dict.fromkeys(("POSITION", "LOCATE"), SqlFunction(_locate, TEXT, TEXT, INTEGER, optional=1)),
    "INSTR": SqlFunction(lambda text, part: _locate(part, text), TEXT, TEXT),
    "OVERLAY": SqlFunction(_overlay, TEXT, TEXT, INTEGER, INTEGER, optional=1),
    "REPLACE": SqlFunction(
        lambda text, old, new: text.str.replace_all(old, new, literal=True), TEXT, FIXED_TEXT, FIXED_TEXT
    ),
    "REPEAT": SqlFunction(lambda text, n: operation("repeat", text, count=_bounded("REPEAT", n)), TEXT, FIXED_INTEGER),
    "REVERSE": SqlFunction(partial(operation, "reverse"), TEXT),
    **{name: SqlFunction(partial(_pad, name), TEXT, FIXED_INTEGER, FIXED_TEXT) for name in ("LPAD", "RPAD")},
    "ASCII": SqlFunction(partial(operation, "ascii"), TEXT),
    "CHR": SqlFunction(partial(operation, "chr"), INTEGER),
    "STARTSWITH": SqlFunction(lambda text, start: text.str.starts_with(start), TEXT, TEXT),
    "ENDSWITH": SqlFunction(lambda text, end: text.str.ends_with(end), TEXT, TEXT),
    "SPLIT_INDEX": SqlFunction(
        lambda text, by, index: operation("split_index", text, index, separator=_separator(by)),
        TEXT,
        FIXED_TEXT,
        INTEGER,
    ),
    "SPLIT": SqlFunction(_split, TEXT, FIXED_TEXT),
    "REGEXP": SqlFunction(lambda text, pattern: text.str.contains(pattern), TEXT, FIXED_TEXT),
    "REGEXP_EXTRACT": SqlFunction(
        lambda text, pattern, group=0: text.str.extract(pattern, group), TEXT, FIXED_TEXT, FIXED_INTEGER, optional=1
    ),
    "REGEXP_SUBSTR": SqlFunction(lambda text, pattern: text.str.extract(pattern, 0), TEXT, FIXED_TEXT),
    # Flink takes the replacement as plain text, with no references to groups.
    "REGEXP_REPLACE": SqlFunction(
        lambda text, pattern, new: text.str.replace_all(pattern, new.replace("$", "$$")), TEXT, FIXED_TEXT, FIXED_TEXT
    ),
    "REGEXP_COUNT": SqlFunction(
        lambda text, pattern: operation("regexp_count", text, pattern=pattern), TEXT, FIXED_TEXT
    ),
    "PARSE_URL": SqlFunction(_parse_url, TEXT, FIXED_TEXT, FIXED_TEXT, optional=1),
    **{name.upper(): SqlFunction(partial(operation, name), TEXT) for name in ("md5", "sha1", "sha224", "sha256")},
    "SHA2": SqlFunction(_sha2, TEXT, FIXED_INTEGER),
    "IS_DIGIT": SqlFunction(partial(_is_spelt, r"\p{Nd}+"), ANY),
    "IS_ALPHA": SqlFunction(partial(_is_spelt, r"\pL+"), ANY),
    "IS_DECIMAL": SqlFunction(partial(_is_spelt, r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"), ANY),
}
