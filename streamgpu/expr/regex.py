"""Compiles the usual patterns of a log's lines into a program for `rows.regex`, which finds groups on a device.

It takes the part of RE2's syntax in which only single characters repeat: literals, classes of ASCII, groups, `|`, `?`,
`^` and `$`. Such a program never jumps back, so it needs little memory to backtrack. RE2 runs any other pattern.
"""

import re
import string
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from streamgpu.expr.rows.regex import (
    BRANCH,
    CHAR,
    END,
    GREEDY,
    JUMP,
    LAZY,
    MATCH,
    MOST_CHOICES,
    SAVE,
    START,
    STEP_WORDS,
)
from streamgpu.kernels.lang import INT_MAX

_Class = frozenset[int]
"""Bytes. Those above ASCII stand for every character above it."""

_ALL = frozenset(range(256))
_ASCII_END = 128
_CONTINUATIONS = frozenset(range(0x80, 0xC0))
_NAMED = {"d": string.digits, "w": string.ascii_letters + string.digits + "_", "s": "\t\n\f\r "}
_ESCAPED = {"t": "\t", "n": "\n", "r": "\r", "f": "\f", "v": "\v"} | {char: char for char in string.punctuation + " "}
_REPEAT = re.compile(r"(?:([?*+])|\{(0|[1-9]\d*)(,(0|[1-9]\d*)?)?\})(\??)", re.ASCII)
_GROUP = re.compile(r"\((\?P?<\w+>|\?:|\?i:|(?!\?))")
_MOST_DEPTH = 32


@dataclass(frozen=True)
class RegexProgram:
    """A compiled pattern."""

    words: bytes
    """Its steps, and then a table of 256 bytes for each class."""
    anchored: bool
    ascii_only: bool
    """It ignores case somewhere, and RE2 knows letters above ASCII that fold into it."""


class _NotCompiledError(Exception):
    """The pattern has something that only RE2 runs."""


@lru_cache(maxsize=256)
def compiled(pattern: str) -> RegexProgram | None:
    """The pattern must be one that RE2 accepts. Return None if it is not of the part that a kernel runs."""
    try:
        return _Compiler(pattern).program()
    except _NotCompiledError:
        return None


class _Compiler:
    """A recursive descent parser, which writes steps whose jumps are relative."""

    def __init__(self, pattern: str) -> None:
        self._pattern, self._at = pattern, 0
        self._groups = 0
        self._classes: dict[_Class, int] = {}
        self._folded = False

    def program(self) -> RegexProgram:
        body = self._alternatives(0, folds=False)
        steps = [[SAVE, 0], *body, [SAVE, 1], [MATCH]]
        if sum(step[0] == BRANCH or (step[0] in (GREEDY, LAZY) and step[2] < step[3]) for step in steps) > MOST_CHOICES:
            raise _NotCompiledError
        firsts = self._classes.setdefault(self._first_bytes(steps), len(self._classes))
        words = np.array([step + [0] * (STEP_WORDS - len(step)) for step in steps], np.int64)
        runs = np.isin(words[:, 0], (GREEDY, LAZY))
        words[runs, 1] = words.nbytes + len(_ALL) * words[runs, 1]
        words[0, 2] = words.nbytes + len(_ALL) * firsts
        tables = b"".join(bytes(byte in members for byte in range(len(_ALL))) for members in self._classes)
        return RegexProgram(words.tobytes() + tables, steps[1][0] == START, self._folded)

    def _first_bytes(self, steps: list[list[int]]) -> _Class:
        """Return the bytes with which a match can begin, but for a match at the start of the text."""
        classes, reached, firsts = list(self._classes), {0}, frozenset[int]()
        for at, (op, *operands) in enumerate(steps):
            if at in reached:
                if op in (GREEDY, LAZY):
                    firsts |= classes[operands[0]]
                elif op in (CHAR, MATCH):
                    firsts |= frozenset(operands) if op == CHAR else _ALL
                if op in (BRANCH, JUMP):
                    reached.add(at + operands[0])
                if op in (SAVE, BRANCH) or (op in (GREEDY, LAZY) and operands[1] == 0):
                    reached.add(at + 1)
        return firsts - _CONTINUATIONS

    def _take(self, text: str) -> bool:
        found = self._pattern.startswith(text, self._at)
        self._at += found * len(text)
        return found

    def _alternatives(self, depth: int, folds: bool) -> list[list[int]]:
        if depth > _MOST_DEPTH:
            raise _NotCompiledError
        branches: list[list[list[int]]] = [[]]
        while self._at < len(self._pattern) and self._pattern[self._at] != ")":
            if self._take("|"):
                branches.append([])
            else:
                branches[-1] += self._repeated(depth, folds)
        steps = branches.pop()
        for branch in reversed(branches):
            steps = [[BRANCH, len(branch) + 2], *branch, [JUMP, len(steps) + 1], *steps]
        return steps

    def _repeated(self, depth: int, folds: bool) -> list[list[int]]:
        atom, least, most, lazy = self._atom(depth, folds), 1, 1, False
        if repeat := _REPEAT.match(self._pattern, self._at):
            self._at, (symbol, low, comma, high, lazy_mark) = repeat.end(), repeat.groups()
            least, lazy = int(low or symbol == "+"), bool(lazy_mark)
            most = 1 if symbol == "?" else int(high) if high else INT_MAX if symbol or comma else least
        if isinstance(atom, frozenset):
            if (least, most, len(atom)) == (1, 1, 1):
                return [[CHAR, min(atom)]]
            if lazy and most != INT_MAX:
                raise _NotCompiledError
            return [[LAZY if lazy else GREEDY, self._classes.setdefault(atom, len(self._classes)), least, most]]
        if (least, most) == (1, 1):
            return atom
        if (least, most, lazy) != (0, 1, False):
            raise _NotCompiledError
        return [[BRANCH, len(atom) + 1], *atom]

    def _atom(self, depth: int, folds: bool) -> _Class | list[list[int]]:
        if group := _GROUP.match(self._pattern, self._at):
            self._at, captures = group.end(), not group[1].endswith(":")
            self._groups += captures
            slot = 2 * self._groups
            steps = self._alternatives(depth + 1, folds or group[1] == "?i:")
            self._take(")")
            return [[SAVE, slot], *steps, [SAVE, slot + 1]] if captures else steps
        if self._take("^") or self._take("\\A"):
            return [[START]]
        if self._take("$") or self._take("\\z"):
            return [[END]]
        if self._take("."):
            return _ALL - {ord("\n")}
        if self._take("["):
            return self._bracketed(folds)
        if (char := self._pattern[self._at]) in "(*+?{":
            raise _NotCompiledError
        if not char.isascii() and not folds:
            self._at += 1
            return [[CHAR, byte] for byte in char.encode()]
        return self._cased(self._member(), folds)

    def _bracketed(self, folds: bool) -> _Class:
        negated, members = self._take("^"), frozenset[int]()
        while not members or not self._take("]"):
            if self._pattern.startswith("[:", self._at):
                raise _NotCompiledError
            member = self._member()
            if len(member) == 1 and not self._pattern.startswith("-]", self._at) and self._take("-"):
                member = frozenset(range(min(member), min(self._member()) + 1))
            members |= member
        return _ALL - self._cased(members, folds) if negated else self._cased(members, folds)

    def _member(self) -> _Class:
        escaped = self._take("\\")
        char, self._at = self._pattern[self._at], self._at + 1
        if escaped and char.isascii() and char.lower() in _NAMED:
            named = frozenset(_NAMED[char.lower()].encode())
            return named if char.islower() else _ALL - named
        if not char.isascii() or (escaped and char not in _ESCAPED):
            raise _NotCompiledError
        return frozenset([ord(_ESCAPED[char] if escaped else char)])

    def _cased(self, members: _Class, folds: bool) -> _Class:
        self._folded |= folds
        return members | {ord(chr(byte).swapcase()) for byte in members if folds and byte < _ASCII_END}
