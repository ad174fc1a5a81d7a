"""The intrinsic by which a kernel on the CPU calls a C function or another kernel, in LLVM IR."""

from llvmlite import ir

from streamgpu.kernels.compiler.intrinsics import I32, I64, Builder, Value


def call_native(b: Builder, on_gpu: bool, function: Value, first: Value, second: Value, third: Value) -> Value:
    if on_gpu:
        return I64(0)
    type = ir.FunctionType(I32, [I64, I64, I64])
    # A call that might throw would need unwinding tables, which the kernels' loader does not take.
    result = b.call(b.inttoptr(function, type.as_pointer()), [first, second, third], attrs=("nounwind",))
    return b.sext(result, I64)
