"""The intrinsic of `widen` in LLVM IR. Only the compiler process imports this."""

from llvmlite import ir

from streamgpu.kernels.compiler.intrinsics import F64, I32, Builder, Value


def float32_from_bits(b: Builder, on_gpu: bool, bits: Value) -> Value:
    return b.fpext(b.bitcast(b.trunc(bits, I32), ir.FloatType()), F64)
