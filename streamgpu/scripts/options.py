"""The options of a table or of a script, which are all text."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from fnmatch import fnmatchcase
from typing import TypeVar

from sqlglot import exp

from streamgpu.core.errors import TopologyError, suggest
from streamgpu.core.masking import is_secret, remember_secret
from streamgpu.sql.errors import error

_Value = TypeVar("_Value")
_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
_WRITTEN_OPTION = re.compile(r"'([\w.-]+)'\s*=\s*'((?:''|[^'\n])*)")
_HOLDS_SECRETS = re.compile(r"jaas|user-info")
_AMOUNT = re.compile(r"\s*(\d{1,12})\s*([a-zµ]*)\s*", re.ASCII)
_DURATIONS = {
    "milliseconds": ("", "ms", "milli", "millis", "millisecond", "milliseconds"),
    "seconds": ("s", "sec", "secs", "second", "seconds"),
    "minutes": ("m", "min", "minute", "minutes"),
    "hours": ("h", "hour", "hours"),
    "days": ("d", "day", "days"),
}
_SIZES = {"": 1, "b": 1, "bytes": 1} | {p + b: 1024**n for n, p in enumerate("kmgt", 1) for b in ("", "b", "ib")}


@dataclass(frozen=True)
class KnownOptions:
    """The names that some options may have. Each may have a * in it."""

    used: tuple[str, ...] = ()
    tuning: tuple[str, ...] = ()
    """Those that tune Flink's own workings and change no row, so that they are accepted and do nothing."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Those that we lack, each with what to do instead."""

    def __or__(self, other: "KnownOptions") -> "KnownOptions":
        return KnownOptions(self.used + other.used, self.tuning + other.tuning, {**self.refused, **other.refused})

    def under(self, prefix: str) -> "KnownOptions":
        used, tuning = (tuple(prefix + name for name in names) for names in (self.used, self.tuning))
        return KnownOptions(used, tuning, {prefix + name: instead for name, instead in self.refused.items()})


class Options:
    """Options by name. `${NAME}` in a value is a variable, which is looked up only when the option is read.

    A variable is put into a value after the script has been parsed, so nothing in it is ever read as SQL. Messages
    quote a value as it was written, and a secret is masked wherever else it turns up.
    """

    def __init__(self, owner: exp.Expr | None, given: Iterable[exp.Expr], variables: Mapping[str, str]) -> None:
        """`given` are `SetOption` nodes, and `variables` come before the environment's. `owner` is for errors."""
        self._owner, self._variables = owner, variables
        self.given = {option.name: option for option in given}

    def __contains__(self, name: str) -> bool:
        return name in self.given

    def error(self, name: str, message: str) -> TopologyError:
        node = self.given[name].this if name in self.given else self._owner
        return TopologyError(message) if node is None else error(node, message)

    def check(self, known: KnownOptions, whose: str) -> None:
        for name in self.given:
            if name in known.used:
                continue
            for pattern, instead in known.refused.items():
                if fnmatchcase(name, pattern):
                    raise self.error(name, f"The option '{name}' is not supported. {instead}".rstrip())
            if not any(fnmatchcase(name, pattern) for pattern in known.tuning):
                near = suggest(name, [each for each in known.used + known.tuning if "*" not in each])
                if is_secret(near):  # The line that the error shows has no name by which to mask it.
                    remember_secret(self.given[name].args["value"].replace("'", "''"))
                raise self.error(name, f"{whose} has no option '{name}'. {near}".rstrip())

    def text(self, name: str) -> str | None:
        if name not in self.given:
            return None
        holds_secret = is_secret(name) or bool(_HOLDS_SECRETS.search(name))

        def look_up(found: re.Match[str]) -> str:
            if found[1]:
                return found[0][1:]
            value = self._variables.get(found[2], os.environ.get(found[2], found[3]))
            if value is None:
                raise self.error(name, f"{found[2]} is not set. Give it in the environment, or by --param.")
            if holds_secret or is_secret(found[2]):
                remember_secret(value)
            return value

        value = _VARIABLE.sub(look_up, self.given[name].args["value"])
        if is_secret(name):
            remember_secret(value)
        return value

    def required(self, name: str) -> str:
        if not (value := self.text(name)):
            raise self.error(name, f"The option '{name}' needs a value.")
        return value

    def choice(self, name: str, choices: Mapping[str, _Value], default: str | None = None) -> _Value:
        """With no `default` it is required. Letter case is no matter."""
        word = (self.required(name) if default is None or name in self else default).lower()
        by_word = {each.lower(): value for each, value in choices.items()}
        if word not in by_word:
            raise self._invalid(name, f"one of {', '.join(choices)}", suggest(word, choices))
        return by_word[word]

    def flag(self, name: str, default: bool = False) -> bool:
        return self.choice(name, {"true": True, "false": False}, str(default))

    def integer(self, name: str) -> int | None:
        if (text := self.text(name)) is not None and not re.fullmatch(r"\s*\d{1,18}\s*", text, re.ASCII):
            raise self._invalid(name, "a whole number")
        return None if text is None else int(text)

    def duration(self, name: str) -> timedelta | None:
        units = {word: timedelta(**{unit: 1}) for unit, words in _DURATIONS.items() for word in words}
        amount = self._amount(name, units, "a duration, such as '500 ms', '10 s' or '1 min'")
        if amount is not None and amount[0] > timedelta.max / amount[1]:
            raise self._invalid(name, "a shorter duration")
        return None if amount is None else amount[0] * amount[1]

    def size(self, name: str) -> int | None:
        amount = self._amount(name, _SIZES, "a size, such as '128 MB'")
        return None if amount is None else amount[0] * amount[1]

    def _amount(self, name: str, units: Mapping[str, _Value], wanted: str) -> tuple[int, _Value] | None:
        if (text := self.text(name)) is None:
            return None
        if not (found := _AMOUNT.fullmatch(text.lower())) or found[2] not in units:
            raise self._invalid(name, wanted)
        return int(found[1]), units[found[2]]

    def _invalid(self, name: str, wanted: str, near: str = "") -> TopologyError:
        written = self.given[name].args["value"]
        return self.error(name, f"'{name}' takes {wanted}, and not '{written}'. {near}".rstrip())


def variables_in(text: str) -> set[str]:
    return {found[2] for found in _VARIABLE.finditer(text)}


def remember_secrets_in(script: str) -> None:
    """Find the secrets that are written in a script, before an error in its syntax can show their lines."""
    for name, value in _WRITTEN_OPTION.findall(script):
        variables = list(_VARIABLE.finditer(value))
        if is_secret(name) and not variables:
            remember_secret(value)
        for variable in variables:
            if variable[3] and (is_secret(name) or is_secret(variable[2])):
                remember_secret(variable[3])
