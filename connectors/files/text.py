"""A file's content as UTF-8 text with line feeds, whatever it was saved as."""

import codecs
import copy
import io
from typing import Any, Protocol

from streamgpu.connectors.files.content import STEP_BYTES, Content, File, MadeContent, open_content
from streamgpu.core.errors import ConnectorError

_PROBE_BYTES = 4 << 10
_UNDECODABLE = "streamgpu.undecodable"
# UTF-32's first, since one of its marks starts with one of UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: None,
}

# What cannot be decoded becomes a byte that is not UTF-8, and so costs its own record.
codecs.register_error(_UNDECODABLE, lambda error: ("\udcff", error.end))


class Converter(Protocol):
    def convert(self, data: bytes | bytearray) -> bytes:
        """Take the next piece, or none at the end. ValueError says why the rest cannot be read."""

    def copy(self) -> "Converter": ...


class ConvertedContent(MadeContent):
    """Its offsets are in the converted text, so it is resumed by converting again from the start."""

    def __init__(self, source: Content, converter: Converter) -> None:
        super().__init__(source.file)
        self._source = source
        self._converter = converter

    def progress(self) -> int:
        return self._source.progress()

    def fork(self) -> Content:
        other = copy.copy(self)
        other._source, other._converter = self._source.fork(), self._converter.copy()
        return other

    def _make(self, wanted: int) -> bytes:
        while True:
            data = self._source.peek(min(max(wanted, _PROBE_BYTES), STEP_BYTES))
            self._source.skip(len(data))
            try:
                made = self._converter.convert(data)
            except ValueError as error:
                raise ConnectorError(f'Cannot read "{self.file.path}": {error}.') from None
            if made or not data:
                return made


class _Recoder:
    def __init__(self, encoding: str, returns_end_lines: bool) -> None:
        self._arguments = encoding, returns_end_lines
        decoder = codecs.getincrementaldecoder(encoding)("surrogateescape" if encoding == "utf-8" else _UNDECODABLE)
        self._decoder: Any = io.IncrementalNewlineDecoder(decoder, translate=True) if returns_end_lines else decoder

    def convert(self, data: bytes | bytearray) -> bytes:
        text: str = self._decoder.decode(bytes(data), final=not data)
        return text.encode(errors="surrogateescape")

    def copy(self) -> "_Recoder":
        other = _Recoder(*self._arguments)
        other._decoder.setstate(self._decoder.getstate())
        return other


def open_text(file: File, encoding: str | None) -> Content:
    """Return a cursor at the start of the text. A byte-order mark says more than `encoding` does."""
    content = open_content(file)
    start = content.peek(_PROBE_BYTES)
    if mark := next((mark for mark in _MARKS if start.startswith(mark)), b""):
        content.skip(len(mark))
        encoding = _MARKS[mark]
    elif encoding is None and (order := _wide_order(start)):
        raise ConnectorError(f'"{file.path}" seems to be UTF-16 with no byte-order mark. Give encoding="{order}".')
    if file.followed:  # It is known by offsets in its own bytes.
        if encoding:
            raise ConnectorError(f'"{file.path}" is in {encoding}, and only UTF-8 can be followed.')
        return content
    text = ConvertedContent(content.fork(), _Recoder(encoding, False)) if encoding else content
    start = text.peek(_PROBE_BYTES) if encoding else start
    if b"\n" not in start and b"\r" in start[:-1]:
        return ConvertedContent(content, _Recoder(encoding or "utf-8", True))
    return text


def check_encoding(file: File, position: dict[str, Any], encoding: str | None) -> None:
    """A position's offset holds under another encoding only if that gives the same text so far."""
    if position.get("encoding") == encoding or not position["offset"]:
        return
    before, now = open_text(file, position.get("encoding")), open_text(file, encoding)
    while (step := min(STEP_BYTES, position["offset"] - now.offset)) > 0 and (part := now.peek(step)):
        if part != before.peek(step):
            raise ConnectorError(
                f'Cannot resume "{file.path}": it was begun with encoding={position.get("encoding")!r}, and what was '
                "read differs under the new one. Keep that encoding, or start afresh with a new checkpoint folder."
            )
        before.skip(step)
        now.skip(step)


def _wide_order(start: bytes | bytearray) -> str | None:
    even, odd = start[0:8:2], start[1:8:2]
    if odd == bytes(4) and all(even):
        return "utf-16-le"
    return "utf-16-be" if even == bytes(4) and odd and all(odd) else None
