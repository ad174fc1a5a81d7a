"""A kernel: an entry function with all that it calls, as a value that can be hashed and sent to the compiler."""

import functools
import hashlib
import inspect
import linecache
import marshal
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from streamgpu.core.errors import EngineError
from streamgpu.kernels import lang

PARAMETER_TYPES = ("int", "float", "Bytes", "UInt16s", "Int32s", "Longs", "Floats", "Float32s")


@dataclass(frozen=True)
class Intrinsic:
    """A function that is written in LLVM IR, as `lang.intrinsic` declares it. `module` holds the code that emits it."""

    name: str
    module: str
    parameters: tuple[str, ...]
    returns: str


@dataclass(frozen=True)
class KernelFunction:
    """A kernel's entry function or one that it calls, as bytecode that can be sent to a compiler process."""

    name: str
    code: bytes
    names: Mapping[str, Any]
    """The constants, functions and intrinsics that its globals name. The compiler supplies `math` and `ON_GPU`."""
    inlining: str
    digest: str
    """Covers the function's behaviour and that of all it calls, but not its file, lines or docstring."""


class Kernel:
    """A function that a stream can launch. Each parameter is annotated with one of `PARAMETER_TYPES`."""

    def __init__(self, function: Callable[..., None], source: str | None = None) -> None:
        self.function = function
        self.name = function.__name__
        self.parameters = _parameter_types(function)
        self._source = source
        if not set(self.parameters) <= set(PARAMETER_TYPES):
            raise EngineError(f"kernel {self.name} has parameters {self.parameters}; allowed: {PARAMETER_TYPES}")

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"

    @property
    def source(self) -> str:
        return self._source or inspect.getsource(self.function)

    @functools.cached_property
    def entry(self) -> KernelFunction:
        return _capture(self.function)

    @functools.cached_property
    def digest(self) -> str:
        return _hash(self.entry.digest, self.parameters)


def kernel(function: Callable[..., None]) -> Kernel:
    """Make a kernel of a function written in the language of `lang`."""
    return Kernel(function)


def generate(name: str, source: str, names: Mapping[str, Any] | None = None) -> Kernel:
    """Make a kernel of the function `name` in generated `source`, which sees `lang`, `math` and `names`."""
    return Kernel(define(name, source, names), source)


def define(name: str, source: str, names: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    """Return the function `name` of generated source, for kernels to call. See `generate`."""
    file = f"<kernel {name} {_hash(source)[:8]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope = {**vars(lang), "math": math, **(names or {}), "__name__": "streamgpu.generated"}
    exec(compile(source, file, "exec", dont_inherit=True), scope)
    function: Callable[..., Any] = scope[name]
    return function


def _capture(function: Callable[..., Any]) -> KernelFunction:
    assert isinstance(function, FunctionType)
    cached: KernelFunction | None = function.__dict__.get("captured")
    if cached is not None:
        return cached
    code = function.__code__
    if code.co_freevars or function.__defaults__:
        raise EngineError(f"kernel function {function.__name__} has a closure or default arguments")
    names = {
        name: _resolve(function.__globals__[name], name)
        for name in code.co_names
        if name in function.__globals__ and name not in ("math", "ON_GPU")
    }
    inlining = function.__dict__.get("inlining", "")
    digests = {name: value.digest if isinstance(value, KernelFunction) else value for name, value in names.items()}
    digest = _hash(function.__name__, _behaviour(code, function.__doc__), digests, inlining)
    captured = KernelFunction(function.__name__, marshal.dumps(code), names, inlining, digest)
    function.__dict__["captured"] = captured
    return captured


def _resolve(value: Any, name: str) -> Any:
    if isinstance(value, FunctionType):
        module = value.__dict__.get("lowered_in")
        if module is None:
            return _capture(value)
        returns = _type_name(value.__annotations__["return"])
        return Intrinsic(value.__name__, module, _parameter_types(value), returns)
    if isinstance(value, bool | float):
        return value
    if isinstance(value, int) and lang.INT_MIN <= value <= lang.INT_MAX:
        return int(value)
    raise EngineError(f"a kernel cannot use {name} = {value!r}")


def _behaviour(code: CodeType, doc: str | None) -> tuple[Any, ...]:
    if any(isinstance(value, int) and not lang.INT_MIN <= value <= lang.INT_MAX for value in code.co_consts):
        raise EngineError(f"kernel function {code.co_name} has an integer literal outside signed 64 bits")
    constants = [None if doc is not None and value == doc else value for value in code.co_consts]
    return code.co_code, constants, code.co_names, code.co_argcount


def _parameter_types(function: Callable[..., Any]) -> tuple[str, ...]:
    code = function.__code__
    return tuple(_type_name(function.__annotations__.get(name)) for name in code.co_varnames[: code.co_argcount])


def _type_name(annotation: Any) -> str:
    aliases = {lang.Pointer: "Pointer", lang.Constant: "Constant"}
    return aliases.get(annotation) or str(getattr(annotation, "__name__", annotation))


def _hash(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
