"""The intrinsic of `staged_words`, in LLVM IR for CUDA. Only the compiler imports this."""

from typing import Any

from llvmlite import ir

_BYTE, _HALF, _WORD = map(ir.IntType, (8, 32, 64))
# A GPU's registers have 32 bits, and one instruction takes any four bytes in a row from two of them.
_JOIN = "{ .reg .b32 low, high; prmt.b32.f4e low, $1, $2, $4; prmt.b32.f4e high, $2, $3, $4; mov.b64 $0, {low, high}; }"


def word_at(b: Any, on_gpu: bool, text: Any, at: Any) -> Any:
    first = b.bitcast(b.gep(b.inttoptr(text, _BYTE.as_pointer()), [b.and_(at, _WORD(-4))]), _HALF.as_pointer())
    halves = [b.load(b.gep(first, [_WORD(index)]), align=4) for index in range(3)]
    return b.asm(ir.FunctionType(_WORD, [_HALF] * 4), _JOIN, "=l,r,r,r,r", [*halves, b.trunc(at, _HALF)], False)
