"""Parses PTX, as NVVM writes it, into functions and tables. What it does not know is an error."""

import re
from dataclasses import dataclass, field

from streamgpu.core.errors import EngineError

_NAME = r"[\w$%]+"
_PARAMETERS = r"\(([^)]*)\)"
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
_SPACE = re.compile(r"\s*")
_HEADER = re.compile(r"\.(?:version|target|address_size)\b[^\n]*")
_FUNCTION = re.compile(
    rf"(?:\.(?:visible|weak)\s+)?\.(entry|func)\s*(?:{_PARAMETERS})?\s*({_NAME})\s*(?:{_PARAMETERS})?\s*([{{;])"
)
_TABLE = re.compile(r"(?:\.(?:visible|weak|common)\s+)?(\.(?:global|const)\b[^=;]*)(?:=\s*\{?([^};]*)\}?\s*)?;")
_SHARED = re.compile(r"(\.shared\b[^;]*);")
_VARIABLE = re.compile(rf"\.(\w+)\s+(?:\.align\s+\d+\s+)?\.([bsuf](\d+))\s+({_NAME})(?:\[(\d+)\])?")
_STATEMENT = re.compile(rf"([{{}}])|({_NAME})\s*:(?:\s*\.branchtargets([^;]*);)?|([^;]*);")
_INSTRUCTION = re.compile(rf"(?:@(!?{_NAME})\s+)?([a-z][\w.:]*)\s*(.*)", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,\s]+")
_TYPE = re.compile(r"[bsu](?:8|16|32|64)|f32|f64|pred")


@dataclass(frozen=True)
class Variable:
    """A parameter, an array in local or shared memory, or a table."""

    space: str
    type: str
    name: str
    size: int


@dataclass(frozen=True)
class Registers:
    """A declaration of registers."""

    names: tuple[str, ...]
    """`%r<>` stands for `%r` with any number."""


@dataclass(frozen=True)
class Label:
    """A target of jumps, or a jump table."""

    name: str
    targets: tuple[str, ...]
    """Not empty if it names a jump table."""


@dataclass(frozen=True)
class Instruction:
    """One PTX instruction, with its line in the source."""

    line: int
    guard: str | None
    name: str
    """With its modifiers and without its types, as in "mul.wide"."""
    types: tuple[str, ...]
    operands: tuple[str, ...]


Statement = Variable | Registers | Label | Instruction | str
"""A str is a brace, which opens or closes a scope."""


@dataclass
class PtxFunction:
    """A kernel's entry, or a function that it calls."""

    name: str
    is_entry: bool
    results: list[Variable]
    parameters: list[Variable]
    body: list[Statement] = field(default_factory=list)


@dataclass
class PtxModule:
    """A parsed PTX file: its functions and its constant tables."""

    functions: dict[str, PtxFunction] = field(default_factory=dict)
    tables: dict[Variable, list[str]] = field(default_factory=dict)
    """Each table's first values; the rest are 0."""
    shared: list[Variable] = field(default_factory=list)
    """The arrays in shared memory that are declared outside every function."""


class UnsupportedPtx(EngineError):
    """Raised when the PTX has something that the emulated device cannot run."""


def items(group: str) -> list[str]:
    """Return what is between the commas of `{a, b}` or `(a, b)`, or else the one operand."""
    return group.strip("{}()").replace(",", " ").split()


def parse(ptx: str) -> PtxModule:
    return _Parser(ptx).module()


class _Parser:
    """A parser of one PTX file."""

    def __init__(self, ptx: str) -> None:
        self._text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), ptx)
        self._at = 0
        self._line = 1
        self._counted = 0

    def module(self) -> PtxModule:
        module = PtxModule()
        while self._skip_space():
            if match := self._take(_FUNCTION):
                kind, results, name, parameters, opener = match.groups()
                if opener == "{":
                    signature = self._variables(results), self._variables(parameters)
                    module.functions[name] = PtxFunction(name, kind == "entry", *signature, self._body())
            elif match := self._take(_TABLE):
                module.tables[self._variable(match[1])] = items(match[2] or "")
            elif match := self._take(_SHARED):
                module.shared.append(self._variable(match[1]))
            elif not self._take(_HEADER):
                raise self._unknown(self._text[self._at :].partition("\n")[0])
        return module

    def _body(self) -> list[Statement]:
        body: list[Statement] = []
        depth = 1
        while self._skip_space() and (match := self._take(_STATEMENT)):
            brace, label, targets, text = match.groups()
            if brace:
                depth += 1 if brace == "{" else -1
                if depth == 0:
                    return body
                body.append(brace)
            elif label:
                body.append(Label(label, tuple(items(targets or ""))))
            elif text.startswith(".reg"):
                body.append(Registers(tuple(re.sub(r"<\d+>", "<>", name) for name in items(text)[2:])))
            elif text.startswith((".param", ".local", ".shared")):
                body.append(self._variable(text))
            elif text and not text.startswith(".pragma"):
                body.append(self._instruction(text))
        raise self._unknown("a function with no end")

    def _instruction(self, text: str) -> Instruction:
        match = _INSTRUCTION.fullmatch(text)
        if match is None:
            raise self._unknown(text)
        guard, parts = match[1], match[2].split(".")
        types = tuple(part for part in parts if _TYPE.fullmatch(part))
        name = ".".join(part for part in parts if part not in types)
        return Instruction(self._line, guard, name, types, tuple(_OPERAND.findall(match[3])))

    def _variables(self, text: str | None) -> list[Variable]:
        return [self._variable(one) for one in (text or "").split(",") if one.strip()]

    def _variable(self, text: str) -> Variable:
        match = _VARIABLE.fullmatch(text.strip())
        if match is None:
            raise self._unknown(text)
        space, type, bits, name, count = match.groups()
        return Variable(space, type, name, int(bits) // 8 * int(count or 1))

    def _skip_space(self) -> bool:
        self._take(_SPACE)
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._at < len(self._text)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._text, self._at)
        if match:
            self._at = match.end()
        return match

    def _unknown(self, text: str) -> UnsupportedPtx:
        return UnsupportedPtx(f"the emulated device does not know line {self._line} of the PTX: {text.strip()}")
