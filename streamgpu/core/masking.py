"""The one masker of secrets, for text that is about to be shown or logged.

A secret is known by the name before it, as in `password=X`, or by its own form, as in `Bearer X`. A bad record is often
one that was cut short or badly quoted, so no rule needs the secret's end: in doubt, the rest of the line goes with it.
"""

import functools
import re
from collections.abc import Iterable

from streamgpu.core.terminal import escape

MASK = "***"

_WORD = (
    r"(?:pass(?:word|wd|phrase|code)|pwd|secret|credential|authori[sz]ation|cookie"
    r"|(?:api|private|access|account|auth|signing|encryption|master|session|ssh)[ _.-]?key"
    r"|token(?:[_-]?(?:value|key))?\b|jwt\b|(?<![a-z ])(?:pass|auth)\b)"
)
_NAME = rf"{_WORD}[\w-]{{0,40}}+"
_QUOTED_NAME = rf"""{_WORD}[^"'\n]{{0,40}}+["']"""
_CALL = r"[\w.]+[(\[]"
"""A traceback shows source, where a secret may be in a call or a subscript."""
_AFTER_STRING = r"(?:\s*(?:[,;)}\]]|$)| [\w-]+=| does not convert)"
"""A quote that anything else follows may be part of the secret."""

# Each keeps its group "name" and any group "end", and masks what lies between.
_RULES = [
    re.compile(pattern, re.I | re.M)
    for pattern in (
        r"(?P<name>-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----)(?s:.*?)(?=-----END|\n\w+ |\Z)",
        # In JSON that is itself a string of JSON. The rest of that string goes with it.
        rf"""(?P<name>{_NAME}\\+":\s*)(?:\\.|[^"\\\n])*""",
        # A string: "password": "X", password = 'X', and a header as {"key": "password", "value": "X"}.
        rf"""(?P<name>(?:{_NAME}|{_QUOTED_NAME}(?:,\s*["']value["'])?)\s*(?:=>?|:)\s*(?:{_CALL})?[bfr]?"""
        rf"""(?P<quote>["']))(?:\\.|(?!(?P=quote){_AFTER_STRING}).)*(?P<end>(?P=quote)?)""",
        # Any other JSON value. The name must stand as a key does, and not as in `sink "secrets": it is full`.
        rf"""(?P<name>(?:^|[{{,]|\\n)[ \t]*["'][^"'\n]{{0,40}}?{_QUOTED_NAME}\s*:\s*)"""
        r"""(?![bfr]?["'])(?:[{\[].*|[^\s,}][^,}\n]*)""",
        # As in a header, YAML or an INI file, to the end of the line or of the string that holds it. Not after a path.
        rf"""(?P<name>(?<![\w/.-])[\w.-]{{0,80}}?{_NAME}(?:[ \t]*:(?!//)|[ \t]+=(?!=))[ \t]*)"""
        rf"""(?!(?:{_CALL})?[bfr]?["'])(?=\S)(?:\\.|(?!"{_AFTER_STRING}).)+""",
        # As in a connection string or a URL's query.
        rf"""(?P<name>(?:{_NAME}|[?&][\w-]{{0,40}}sig(?:nature)?)=)(?!(?:{_CALL})?[bfr]?["']|[.,]?(?:\s|$))"""
        r"""(?:(?:Basic|Bearer|Token) )?[^\s"'&]+?(?=[\s"'&]|[,)}]{1,4}(?:\s|$)|$)""",
        rf"(?P<name><{_NAME}>)[^<\n]+",
        r"""(?P<name>(?<![a-z])Bearer[ \t]+)(?!token\b)[^\s"'\\]+""",
        r"(?P<name>)(?<![\w-])(?-i:eyJ[\w-]{8,}\.eyJ)[\w.-]*",  # A JSON Web Token.
        r"""(?P<name>://[^\s"'/:@\[]+:)(?!\d{1,5}\b)[^\s"'@/]+$""",  # A URL that was cut short before its @.
    )
]
_SECRET_WORD = re.compile(_WORD, re.I)
_ASSIGNED = re.compile(rf"""{_NAME}["']?\s*[=:]""", re.I)
# Not in the label that starts a message, as in `sink "tokens": ...`.
_ASSIGNED_IN_MESSAGE = re.compile(r"""\w "[^"]*": (?!")|((?:password|secret|token)\w{0,40}+["']?\s*[=:])""", re.I)
_STRING = re.compile(r"""(["'])(?:\\.|(?!\1)[^\\])*\1""")
_CREDENTIALS = re.compile(r"""(?<=[^\s"'/:@]:)(?!//)[^\s"'@]{1,4096}+(?=@)""")


_KNOWN: list[str] = []


def remember_secret(value: str) -> None:
    """Have `mask` hide this value wherever it stands as a word, for as long as the process lives."""
    if value not in _KNOWN:
        _KNOWN.append(value)


@functools.lru_cache(4096)
def is_secret(name: str) -> bool:
    """Whether a column's name says that its values are secrets."""
    return _SECRET_WORD.search(name) is not None


def sanitize(text: str) -> str:
    """Make a message fit to be shown: mask its secrets, and escape what would command a terminal."""
    return mask(escape(text))


def mask(text: str) -> str:
    """Hide the secrets in data or a message, which may quote source. Masking twice does no harm."""
    text = mask_values(text, [*_KNOWN, *map(escape, _KNOWN)], whole_words=True)
    for rule in _RULES:
        text = rule.sub(lambda found: found["name"] + MASK + found.groupdict().get("end", ""), text)
    return "\n".join(
        _hide_strings(line, next((each for each in _ASSIGNED_IN_MESSAGE.finditer(line) if each[1]), None))
        for line in text.split("\n")
    )


def mask_values(text: str, secrets: Iterable[str | None], *, whole_words: bool = False) -> str:
    """Hide secrets whose values are known, such as a connection's password in a library's error."""
    edge = r"(?<!\w){}(?!\w)" if whole_words else "{}"
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = re.sub(edge.format(re.escape(secret)), MASK, text)
    return text


def mask_source(source: str) -> str:
    """Hide, on each line of source, every string after a name such as `password`, and the secret in `user:secret@`."""
    return "\n".join(_hide_strings(line, _ASSIGNED.search(line)) for line in source.split("\n"))


def _hide_strings(line: str, after: re.Match[str] | None) -> str:
    start = after.end() if after else len(line)
    line = line[:start] + _STRING.sub(rf"\1{MASK}\1", line[start:])
    return _CREDENTIALS.sub(MASK, line) if "@" in line else line
