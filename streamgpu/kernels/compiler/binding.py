"""Makes Numba functions of kernel functions. The CPU and CUDA front ends differ only in what they pass to `Binder`."""

import builtins
import importlib
import marshal
import math
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

from numba import types

from streamgpu.kernels.compiler.intrinsics import F32, F64, I8, I16, I32, I64, element
from streamgpu.kernels.kernel import Intrinsic, KernelFunction

_ELEMENTS = {"Bytes": I8, "UInt16s": I16, "Int32s": I32, "Longs": I64, "Floats": F64, "Float32s": F32}


class PointerType(types.Type):  # type: ignore[misc]
    """The Numba type of a kernel's pointer. Unlike Numba's own pointer, it loads every element as int64 or float64."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.value_type = types.float64 if name.startswith("Float") else types.int64


TYPES = {
    "int": types.int64,
    "float": types.float64,
    "bool": types.boolean,
    "None": types.none,
    "Single": types.float32,
    "FourSingles": types.UniTuple(types.float32, 4),
    "TwoWords": types.UniTuple(types.int64, 2),
    **{name: PointerType(name) for name in _ELEMENTS},
}


class Binder:
    """The adapter to one of Numba's front ends. It makes a Numba dispatcher for each kernel function and intrinsic."""

    def __init__(self, extending: Any, jit: Callable[[FunctionType, str], Any], on_gpu: bool) -> None:
        """`extending` is the front end's extension module; `jit` takes a function and its `inlining`."""
        self._extending = extending
        self._jit = jit
        self._on_gpu = on_gpu
        self._bound: dict[str | Intrinsic, Any] = {}
        self.math = math
        """What the name `math` means in a kernel."""
        _register_pointers(extending)

    def bind(self, source: KernelFunction) -> Any:
        """Dispatchers are cached, so a function that several kernels call is compiled once in a process."""
        if source.digest not in self._bound:
            scope = {"__builtins__": builtins, "__name__": "kernel", "math": self.math, "ON_GPU": self._on_gpu}
            for name, value in source.names.items():
                if isinstance(value, KernelFunction):
                    value = self.bind(value)
                elif isinstance(value, Intrinsic):
                    value = self.intrinsic(value)
                scope[name] = value
            function = FunctionType(marshal.loads(source.code), scope)
            self._bound[source.digest] = _ignoring_literals(self._jit(function, source.inlining))
        return self._bound[source.digest]

    def intrinsic(self, declared: Intrinsic) -> Any:
        if declared not in self._bound:
            lower = getattr(importlib.import_module(declared.module), declared.name)

            def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
                given = zip(declared.parameters, signature.args, arguments, strict=True)
                values = (type.literal_value if name == "Constant" else value for name, type, value in given)
                value = lower(builder, self._on_gpu, *values)
                return context.get_dummy_value() if value is None else value

            def typed(*given: Any) -> Any:
                if not all(map(_accepts, declared.parameters, given)):
                    return None
                wanted = (TYPES.get(name, type) for name, type in zip(declared.parameters, given, strict=True))
                return TYPES[declared.returns](*wanted), generate

            # Numba reads the parameters from the function's signature, and packs *args into a tuple.
            names = "".join(f"a{index}, " for index in range(len(declared.parameters)))
            function = eval(f"lambda context, {names}: typed({names})", {"typed": typed, "__name__": "kernel"})
            function.__name__ = function.__qualname__ = declared.name
            self._bound[declared] = self._extending.intrinsic(function)
        return self._bound[declared]


def _ignoring_literals(dispatcher: Any) -> Any:
    """Numba would compile a function again for each constant that is passed to it, which LLVM folds anyway."""
    template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda given, named: template(tuple(map(_plain, given)), named)
    return dispatcher


def _plain(type: Any) -> Any:
    return types.Tuple(tuple(map(_plain, type))) if isinstance(type, types.BaseTuple) else types.unliteral(type)


def _accepts(name: str, given: Any) -> bool:
    """Numba would convert a float to an int without a word, so only exact kinds pass."""
    if name == "int":
        return isinstance(given, types.Integer | types.Boolean)
    if name == "bool":
        return isinstance(given, types.Boolean)
    if name == "float":
        return isinstance(given, types.Float)
    if name == "Constant":
        return isinstance(given, types.IntegerLiteral)
    return isinstance(given, PointerType) if name == "Pointer" else bool(given == TYPES[name])


def _register_pointers(extending: Any) -> None:
    @extending.register_model(PointerType)
    class PointerModel(extending.models.PrimitiveModel):  # type: ignore[misc]
        """A pointer's form in LLVM IR: a 64-bit integer."""

        def __init__(self, manager: Any, type: PointerType) -> None:
            super().__init__(manager, type, I64)

    @extending.type_callable(operator.getitem)  # type: ignore[untyped-decorator]
    def type_load(context: Any) -> Any:
        def typer(pointer: Any, index: Any) -> Any:
            if isinstance(pointer, PointerType) and isinstance(index, types.Integer):
                return pointer.value_type(pointer, types.int64)
            return None

        return typer

    @extending.type_callable(operator.setitem)  # type: ignore[untyped-decorator]
    def type_store(context: Any) -> Any:
        def typer(pointer: Any, index: Any, value: Any) -> Any:
            if not isinstance(pointer, PointerType) or not isinstance(index, types.Integer):
                return None
            if not _accepts("float" if pointer.value_type == types.float64 else "int", value):
                return None
            return types.none(pointer, types.int64, pointer.value_type)

        return typer

    @extending.lower_builtin(operator.getitem, PointerType, types.Integer)  # type: ignore[untyped-decorator]
    def load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stored = _ELEMENTS[signature.args[0].name]
        address, index = arguments
        value = builder.load(element(builder, address, index, stored))
        if stored == F32:
            return builder.fpext(value, F64)
        return builder.zext(value, I64) if stored in (I8, I16) else builder.sext(value, I64) if stored == I32 else value

    @extending.lower_builtin(operator.setitem, PointerType, types.Integer, types.Number)  # type: ignore[untyped-decorator]
    def store(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, index, value = arguments
        stored = _ELEMENTS[signature.args[0].name]
        if stored != value.type:
            value = builder.fptrunc(value, F32) if stored == F32 else builder.trunc(value, stored)
        builder.store(value, element(builder, address, index, stored))
        return context.get_dummy_value()


def _memoized(resolve: Any) -> Any:
    """Numba tries some forty templates for every `+`, on every pass over a function. The answer never changes."""
    known: dict[Any, Any] = {}

    def memoized(function: Any, context: Any, arguments: Any, keywords: Any) -> Any:
        key = function, context, tuple(arguments), tuple(dict(keywords).items())
        if key not in known:
            known[key] = resolve(function, context, arguments, keywords)
        return known[key]

    return memoized


types.Function.get_call_type = _memoized(types.Function.get_call_type)
