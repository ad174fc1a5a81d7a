"""Compiles a kernel to PTX with numba-cuda, which needs no GPU and no driver for it. Every parameter is 8 bytes."""
# ruff: noqa: E402

import math
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

# numba-cuda 0.30 reads np.row_stack, which NumPy 2.5 removed.
vars(np).setdefault("row_stack", lambda arrays: np.vstack(arrays))

from llvmlite import ir
from numba import cuda, types
from numba.core.typing import Signature
from numba.cuda import cgutils, codegen, dispatcher, extending
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.cpython import numbers, rangeobj
from numba.cuda.cudadrv import nvvm
from numba.cuda.typing import templates

from streamgpu.kernels.compiler.binding import TYPES, Binder
from streamgpu.kernels.compiler.intrinsics import F64, I64, call
from streamgpu.kernels.kernel import KernelFunction
from streamgpu.kernels.native import ENTRY


def _jit(function: FunctionType, inlining: str) -> Any:
    """Here every function is inlined, whatever its mark: a call spills registers to memory."""
    return cuda.jit(device=True)(function)


def _math() -> Any:
    """Here Numba's floor, ceil and trunc give floats, where on the CPU, as in Python, they give ints."""
    module = ModuleType("math")
    vars(module).update(vars(math))
    for name in ("floor", "ceil", "trunc"):
        setattr(module, name, _giving_int(getattr(math, name)))
    return module


def _giving_int(rounding: Any) -> Any:
    def rounded(value: Any) -> Any:
        """Only its overload is ever called."""

    @extending.overload(rounded)
    def choose(value):  # type: ignore[no-untyped-def]  # Numba compares the annotations with the lambdas'.
        return (lambda value: int(rounding(value))) if isinstance(value, types.Float) else (lambda value: value + 0)

    return rounded


def _linked_modules(library: Any) -> list[Any]:
    """Return each module once, where Numba lists it for every path of calls to it and NVVM then parses each copy.

    Callers come first, since the linker drops a function that nothing so far has called.
    """
    callees_first: dict[Any, Any] = {}

    def visit(caller: Any) -> None:
        if caller not in callees_first:
            for callee in sorted(caller._linking_libraries, key=lambda callee: callee.name):
                visit(callee)
            callees_first[caller] = caller._module

    visit(library)
    return list(reversed(callees_first.values()))


def _start_range(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
    given = context.make_helper(b, signature.args[0], arguments[0])
    loop = context.make_helper(b, signature.return_type)
    loop.iter, loop.step = cgutils.alloca_once_value(b, given.start), given.step
    loop.stop = b.select(b.icmp_signed("==", given.step, I64(0)), given.start, given.stop)
    return loop._getvalue()


def _step_range(context: Any, b: Any, signature: Any, arguments: Any, result: Any) -> None:
    loop = context.make_helper(b, signature.args[0], arguments[0])
    value, falls = b.load(loop.iter), b.icmp_signed("<", loop.step, I64(0))
    result.set_valid(b.select(falls, b.icmp_signed(">", value, loop.stop), b.icmp_signed("<", value, loop.stop)))
    result.yield_(value)
    b.store(b.add(value, loop.step), loop.iter)


def _lower_ranges_as_c_does() -> None:
    """Numba counts a range's steps first, by a 64-bit division, and NVVM cannot simplify its way of taking them."""
    ours = {
        ("getiter", (types.range_state64_type,)): _start_range,
        ("iternext", (types.range_iter64_type,)): iternext_impl(RefType.BORROWED)(_step_range),
    }
    lowerings = rangeobj.registry.functions
    lowerings[:] = [(ours.get((name, given), lower), name, given) for lower, name, given in lowerings]


_lower_ranges_as_c_does()
# NVVM's own remainder is x - y * trunc(x / y), which is not exact, and `%` and `//` on floats are built on it.
ir.IRBuilder.frem = lambda builder, left, right: call(builder, "__nv_fmod", F64, left, right)
# Types make Numba's class of signature, where `type_callable` here accepts only numba-cuda's copy of it.
templates.Signature = Signature
codegen.CUDACodeLibrary.modules = property(_linked_modules)
# Numba asks the driver for this on every call of a helper. The IR that it makes for our language does not depend on it.
dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=(7, 5))
# Numba marks signed overflow as impossible, and NVVM builds on that. Our ints wrap.
numbers._int_arith_flags = lambda type: []
_binder = Binder(extending, _jit, on_gpu=True)
_binder.math = _math()


def compile_kernel(function: KernelFunction, parameters: tuple[str, ...], option: str) -> bytes:
    """`option` is a virtual architecture, such as "compute_80"."""
    compiled = _binder.bind(function).compile_device(tuple(TYPES[name] for name in parameters))
    if compiled.signature.return_type != types.none:
        raise TypeError(f"kernel {function.name} returns a value")
    # A fused multiply-add rounds once where the CPU rounds twice.
    program = nvvm.CompilationUnit({"arch": option, "opt": 3, "fma": False})
    for module in (_entry(compiled, parameters), *_modules(compiled)):
        program.add_module(nvvm.llvm_replace(str(module)).encode())
    try:
        program.verify()
        program.lazy_add_module(nvvm.LibDevice().get())
        return bytes(program.compile().rstrip(b"\0"))
    except Exception as error:
        error.add_note(program.get_log())
        raise


def _entry(compiled: Any, parameters: tuple[str, ...]) -> Any:
    module = compiled.target_context.create_module(ENTRY)
    entry = ir.Function(
        module, ir.FunctionType(ir.VoidType(), [F64 if p == "float" else I64 for p in parameters]), ENTRY
    )
    builder = ir.IRBuilder(entry.append_basic_block())
    description = compiled.fndesc
    body = description.declare_function(module)
    description.call_conv.call_function(builder, body, description.restype, description.argtypes, entry.args)
    builder.ret_void()
    nvvm.set_cuda_kernel(entry)
    return module


def _modules(compiled: Any) -> list[Any]:
    modules: list[Any] = compiled.library.modules
    for module in modules:
        for function in module.functions:
            if not function.is_declaration:
                function.linkage = "linkonce_odr"  # So that the PTX keeps no copy of what was inlined.
                function.attributes.add("alwaysinline")
    return modules
