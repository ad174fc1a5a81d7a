"""Takes recorded code's inputs apart into words, and puts its result together from a control block.

Inputs and results are trees of tuples, lists, dicts and dataclasses with slots, such as a `Batch`. Their leaves:

| Leaf | As an input | In a result |
| --- | --- | --- |
| An int, or a buffer | May differ in each batch | Is read from the block |
| An array of Arrow or NumPy | May differ, but not in type. The code may only pass it on | Is that input, or is empty |
| Anything else | Must be what it was | Is that input, or an immutable constant |

Both ways are written as straight-line Python for each recording, since walking the trees would cost too much.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from enum import Enum
from types import CodeType, MethodType
from typing import Any

import numpy as np
import pyarrow as pa

from streamgpu.devices.base import Buffer
from streamgpu.devices.recording import RESULTS
from streamgpu.devices.replay.tracing import (
    TracedAllocation,
    TracedBuffer,
    TracedInt,
    Tracer,
    UnrecordableError,
    value_of,
)

Match = Callable[[tuple[Any, ...]], tuple[tuple[int, ...], tuple[Any, ...]] | None]
"""Returns the inputs' words and all their nodes, or None if the recording is not for such inputs."""
Build = Callable[[Sequence[int], Buffer, tuple[Any, ...]], Any]
"""Returns the result, given the control block, the arena of results and the inputs' nodes."""

_BY_VALUE = (str, bytes, frozenset, pa.DataType, MethodType)
_IMMUTABLE = (str, bytes, frozenset, pa.DataType, type(None), int, float, Enum)


class _PassedArray:
    """The stand-in for an array, of which traced code may know only the type."""

    def __init__(self, type: pa.DataType | None) -> None:
        self.type = type

    def __bool__(self) -> bool:
        raise UnrecordableError("it looks at an array")


class Signature:
    """The form of one call's inputs and of its result."""

    def __init__(self, inputs: tuple[Any, ...], tracer: Tracer) -> None:
        self._tracer = tracer
        self._constants: dict[str, Any] = {}
        self._matching: list[str] = []
        self._building: list[str] = []
        self._words: list[str] = []
        self._nodes: list[Any] = []
        """The stand-in for each node of the inputs."""
        self._buffers: dict[int, int] = {}
        """The first node of each buffer among the inputs, by its id."""
        self._contents: list[tuple[Any, list[Any]]] = []
        self._built: dict[int, str] = {}
        self.stand_ins: tuple[Any, ...] = self._take_apart(inputs, "inputs")

    def compile(self, traced_result: Any, real_result: Any) -> tuple[Match, Build]:
        """Also moves each allocation that the result refers to into the arena of results."""
        for node, before in self._contents:
            if len(now := _children(node)) != len(before) or any(a is not b for a, b in zip(now, before, strict=True)):
                raise UnrecordableError("it changes its inputs")
        self._built = {id(node): f"nodes[{index}]" for index, node in enumerate(self._nodes)}
        result = self._put_together(traced_result, real_result)
        words, nodes = "".join(self._words), "".join(f"n{index}, " for index in range(len(self._nodes)))
        match = ["def match(inputs):", *self._matching, f"return ({words}), ({nodes})"]
        build = ["def build(block, arena, nodes):", "base = arena.address", *self._building, f"return {result}"]
        scope = self._constants
        exec(_compiled("\n    ".join(match) + "\n" + "\n    ".join(build)), scope)
        return scope.pop("match"), scope.pop("build")

    def _constant(self, value: Any) -> str:
        self._constants[name := f"k{len(self._constants)}"] = value
        return name

    def _take_apart(self, value: Any, source: str) -> Any:
        index, kind, given = len(self._nodes), type(value), self._tracer.given
        name = f"n{index}"
        self._nodes.append(None)
        self._matching.append(f"{name} = {source}")

        def refuse_if(condition: str) -> None:
            self._matching.append(f"if {condition}: return None")

        other_kind = f"type({name}) is not {self._constant(kind)}"
        stand_in: Any
        if kind is int:
            refuse_if(other_kind)
            self._words.append(f"{name}, ")
            stand_in = given(value)
        elif _is_buffer(value) and (first := self._buffers.setdefault(id(value), index)) < index:
            refuse_if(f"{name} is not n{first}")  # Code may go by that, as when it lists a column's owners once each.
            stand_in = self._nodes[first]
        elif _is_buffer(value):
            refuse_if(other_kind)
            self._words.append(f"{name}.address, {name}.size, ")
            stand_in = TracedBuffer(None, given(value.address), given(value.size))
        elif isinstance(value, pa.Array):
            refuse_if(f"{other_kind} or {name}.type != {self._constant(value.type)}")
            stand_in = _PassedArray(value.type)
        elif kind is np.ndarray:
            refuse_if(other_kind)
            stand_in = _PassedArray(None)
        elif kind in (tuple, list):
            refuse_if(f"{other_kind} or len({name}) != {len(value)}")
            stand_in = kind([self._take_apart(each, f"{name}[{at}]") for at, each in enumerate(value)])
        elif kind is dict:
            value = value.copy()  # Another thread may be adding to a cache.
            refuse_if(f"{other_kind} or list({name}) != {self._constant(list(value))}")
            stand_in = {key: self._take_apart(each, f"{name}[{self._constant(key)}]") for key, each in value.items()}
        elif fields := _fields(kind):
            refuse_if(other_kind)
            stand_in = kind(*[self._take_apart(getattr(value, field), f"{name}.{field}") for field in fields])
        else:
            same = self._constant(stand_in := value)
            refuse_if(
                f"{name} is not {same}" + f" and ({other_kind} or {name} != {same})" * isinstance(value, _BY_VALUE)
            )
        self._nodes[index] = stand_in
        self._contents.append((stand_in, _children(stand_in)))
        return stand_in

    def _put_together(self, traced: Any, real: Any) -> str:
        """Return an expression for a node of the result, which must be as the real run's."""
        if isinstance(traced, TracedInt):
            # A comparison's stand-in is 0 or 1, where the real result is a bool.
            _require(isinstance(real, int) and traced.value == real)
            return f"block[{self._tracer.place_of(traced)}]" + " != 0" * (type(real) is bool)
        if isinstance(traced, _IMMUTABLE):
            _require(traced is real or traced == real)
            return self._constant(traced)
        if id(traced) not in self._built:
            made = self._make(traced, real)
            self._built[id(traced)] = name = f"r{len(self._building)}"
            self._building.append(f"{name} = {made}")
        return self._built[id(traced)]

    def _make(self, traced: Any, real: Any) -> str:
        if isinstance(traced, TracedBuffer):
            _require(_is_buffer(real) and (traced.address.value, value_of(traced.size)) == (real.address, real.size))
            address, size = (f"block[{self._tracer.place_of(word)}]" for word in (traced.address, traced.size))
            if isinstance(traced.whole, TracedAllocation):
                traced.whole.arena = RESULTS
                return f"arena.slice({address} - base, {size})"
            whole = self._built[id(traced.whole)]
            return f"{whole}.slice({address} - {whole}.address, {size})"
        kind = type(traced)
        _require(kind is type(real))
        if _is_buffer(traced) or (kind is np.ndarray and not traced.size):
            _require(traced is real)
            return self._constant(traced)
        if kind not in (tuple, list, dict) and not _fields(kind):
            raise UnrecordableError(f"its result has a {kind.__name__}")
        _require(len(ours := _children(traced)) == len(theirs := _children(real)))
        parts = list(map(self._put_together, ours, theirs))
        if kind is dict:
            _require(list(traced) == list(real))
            return (
                "{" + "".join(f"{self._constant(key)}: {part}, " for key, part in zip(traced, parts, strict=True)) + "}"
            )
        listed = "".join(f"{part}, " for part in parts)
        return (
            f"({listed})" if kind is tuple else f"[{listed}]" if kind is list else f"{self._constant(kind)}({listed})"
        )


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    """A stage's tasks all write the same source, and to compile it is most of the cost of a recording."""
    return compile(source, "<recording>", "exec")


def _require(is_alike: bool) -> None:
    if not is_alike:
        raise UnrecordableError("it gave another result the second time")


def _is_buffer(value: Any) -> bool:
    return hasattr(value, "address") and hasattr(value, "slice")


def _find_fields(kind: type) -> list[str]:
    """Return none unless the class is only its fields, so that it can be made again from them."""
    if not (dataclasses.is_dataclass(kind) and "__slots__" in vars(kind)) or hasattr(kind, "__post_init__"):
        return []
    fields = dataclasses.fields(kind)
    return [field.name for field in fields] if all(field.init and not field.kw_only for field in fields) else []


_fields: Callable[[type], list[str]] = functools.cache(_find_fields)


def _children(node: Any) -> list[Any]:
    if type(node) in (tuple, list, dict):
        return list(node.values() if type(node) is dict else node)
    return [getattr(node, field) for field in _fields(type(node))]
