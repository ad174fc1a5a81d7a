"""Hides secrets in text that is about to be shown or logged."""

import re

from streamgpu.core.location import redact

SECRET_NAME = r"(?:password|passwd|secret|api[_-]?key|token\b)"
# A bad record is often one that was cut short, so a string need not end.
_QUOTED = re.compile(rf"""({SECRET_NAME}\w*["']?\s*[=:]\s*)(["'])(?:\\.|(?!\2).)*(\2?)""", re.I)
# As in a connection string, a URL's query, or a JSON number.
_BARE = re.compile(rf"""({SECRET_NAME}\w*(?:=|":\s*(?=-?\d)))[^\s"'&,)}}]+""", re.I)


def mask(text: str) -> str:
    """`redact` is for source, whose secrets are whole strings. Data and messages have other kinds as well."""
    return redact(_BARE.sub(r"\1***", _QUOTED.sub(r"\1\2***\3", text)))
