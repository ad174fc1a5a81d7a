"""Hides secrets in text that is about to be shown or logged."""

import re

from streamgpu.core.location import redact

SECRET_NAME = r"(?:password|passwd|secret|api[_-]?key|token\b)"
_CALL = r"[\w.]+[(\[]"
"""A traceback shows source, where a secret may be in a call or a subscript."""
# A bad record is often one that was cut short, so a string need not end.
_QUOTED = re.compile(rf"""({SECRET_NAME}\w*["']?\s*[=:]\s*(?:{_CALL})?[bfr]?)(["'])(?:\\.|(?!\2).)*(\2?)""", re.I)
# As in a connection string, a URL's query, or a JSON number.
_BARE = re.compile(rf"""({SECRET_NAME}\w*(?:=(?!{_CALL}["']\*\*\*["'])|":\s*(?=-?\d)))[^\s"'&,)}}]+""", re.I)
# In JSON that is itself a string of JSON. The rest of that string goes with it.
_ESCAPED = re.compile(rf"""({SECRET_NAME}\w*\\+":\s*)(?:\\.|[^"\\])*""", re.I)


def mask(text: str) -> str:
    """`redact` is for source, whose secrets are whole strings. Data and messages have other kinds as well."""
    text = _QUOTED.sub(r"\1\2***\3", _ESCAPED.sub(r"\1***", text))
    return redact(_BARE.sub(r"\1***", text))
