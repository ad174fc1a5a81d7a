"""The functions of `intrinsics` in LLVM IR. Only the compiler process imports this."""

from llvmlite import ir

from streamgpu.kernels.compiler.intrinsics import F64, I64, Builder, Value, call


def choose(b: Builder, on_gpu: bool, condition: Value, chosen: Value, other: Value) -> Value:
    return b.select(condition, chosen, other)


choose_float = choose


def first_fault(b: Builder, on_gpu: bool, earlier: Value, later: Value) -> Value:
    return b.select(b.icmp_signed("!=", earlier, I64(0)), earlier, later)


def floor(b: Builder, on_gpu: bool, value: Value) -> Value:
    return call(b, "__nv_floor" if on_gpu else "llvm.floor.f64", F64, value)


def ceil(b: Builder, on_gpu: bool, value: Value) -> Value:
    return call(b, "__nv_ceil" if on_gpu else "llvm.ceil.f64", F64, value)


def rint(b: Builder, on_gpu: bool, value: Value) -> Value:
    return call(b, "__nv_rint" if on_gpu else "llvm.rint.f64", F64, value)


def fmod(b: Builder, on_gpu: bool, left: Value, right: Value) -> Value:
    # On CUDA, `frem` divides and multiplies back, which is not exact.
    return call(b, "__nv_fmod", F64, left, right) if on_gpu else b.frem(left, right)


def to_float32(b: Builder, on_gpu: bool, value: Value) -> Value:
    return b.fpext(b.fptrunc(value, ir.FloatType()), F64)
