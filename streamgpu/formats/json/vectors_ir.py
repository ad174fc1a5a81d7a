"""The intrinsics of `vectors`, in LLVM's generic vectors, which any CPU has. Only the compiler imports this."""

from typing import Any

from llvmlite import ir

from streamgpu.formats.json.vectors import WIDTH

_BYTE = ir.IntType(8)
_VECTOR = ir.VectorType(_BYTE, WIDTH)


def bytes_between(b: Any, on_gpu: bool, data: Any, at: Any, low: Any, high: Any) -> Any:
    above_low = b.sub(_load(b, data, at), _repeat(b, low))
    return _bits(b, b.icmp_unsigned("<=", above_low, _repeat(b, b.sub(high, low))))


def bytes_differing(b: Any, on_gpu: bool, data: Any, at: Any, other: Any) -> Any:
    return _bits(b, b.icmp_unsigned("!=", _load(b, data, at), _load(b, data, other)))


def _load(b: Any, data: Any, at: Any) -> Any:
    first = b.gep(b.inttoptr(data, _BYTE.as_pointer()), [at])
    return b.load(b.bitcast(first, _VECTOR.as_pointer()), align=1)


def _repeat(b: Any, value: Any) -> Any:
    index = ir.IntType(32)
    one = b.insert_element(_VECTOR(None), b.trunc(value, _BYTE), index(0))
    return b.shuffle_vector(one, one, ir.VectorType(index, WIDTH)(None))


def _bits(b: Any, flags: Any) -> Any:
    return b.zext(b.bitcast(flags, ir.IntType(WIDTH)), ir.IntType(64))
