"""The intrinsics of `lang` in LLVM IR, for both machines. Pointers arrive as i64 addresses."""

from typing import Any

from llvmlite import ir

from streamgpu.kernels.lang import SCRATCH_BYTES

I1, I8, I32, I64, F64 = ir.IntType(1), ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.DoubleType()
Builder = Any
Value = Any


def call(b: Builder, name: str, returns: Any, *arguments: Value) -> Value:
    """Call an LLVM intrinsic, declaring it on first use."""
    function = b.module.globals.get(name) or ir.Function(
        b.module, ir.FunctionType(returns, [argument.type for argument in arguments]), name
    )
    return b.call(function, arguments)


def element(b: Builder, address: Value, index: Value, type: Any) -> Value:
    return b.gep(b.inttoptr(address, type.as_pointer()), [index])


def _register(b: Builder, name: str) -> Value:
    return b.zext(call(b, f"llvm.nvvm.read.ptx.sreg.{name}.x", I32), I64)


def thread_index(b: Builder, on_gpu: bool) -> Value:
    return b.add(b.mul(_register(b, "ctaid"), _register(b, "ntid")), _register(b, "tid")) if on_gpu else I64(0)


def thread_count(b: Builder, on_gpu: bool) -> Value:
    return b.mul(_register(b, "nctaid"), _register(b, "ntid")) if on_gpu else I64(1)


def address_of(b: Builder, on_gpu: bool, address: Value) -> Value:
    return address


bytes_at = longs_at = floats_at = address_of


def scratch(b: Builder, on_gpu: bool) -> Value:
    with b.goto_entry_block():
        memory = b.alloca(ir.ArrayType(I64, SCRATCH_BYTES // 8))
    return b.ptrtoint(memory, I64)


def load8(b: Builder, on_gpu: bool, data: Value, at: Value) -> Value:
    if not on_gpu:
        return b.load(b.bitcast(element(b, data, at, I8), I64.as_pointer()), align=1)
    # CUDA faults on an unaligned load, so join the aligned words that hold the first byte and the last.
    address = b.add(data, at)
    low, high = (
        b.load(b.inttoptr(b.and_(byte, I64(-8)), I64.as_pointer()), align=8)
        for byte in (address, b.add(address, I64(7)))
    )
    bits = b.shl(b.and_(address, I64(7)), I64(3))
    return b.or_(b.lshr(low, bits), b.shl(b.shl(high, I64(1)), b.sub(I64(63), bits)))


def store8(b: Builder, on_gpu: bool, data: Value, at: Value, word: Value) -> None:
    b.store(word, b.bitcast(element(b, data, at, I8), I64.as_pointer()), align=1)


def copy_bytes(b: Builder, on_gpu: bool, target: Value, to: Value, source: Value, at: Value, count: Value) -> None:
    pointers = element(b, target, to, I8), element(b, source, at, I8)
    call(b, "llvm.memcpy.p0i8.p0i8.i64", ir.VoidType(), *pointers, count, I1(0))


def prefetch(b: Builder, on_gpu: bool, address: Value) -> None:
    if not on_gpu:
        for_writing, keep_close, data_cache = I32(1), I32(3), I32(1)
        pointer = b.inttoptr(address, I8.as_pointer())
        call(b, "llvm.prefetch.p0i8", ir.VoidType(), pointer, for_writing, keep_close, data_cache)


def shift_right(b: Builder, on_gpu: bool, value: Value, bits: Value) -> Value:
    return b.lshr(value, bits)


def below(b: Builder, on_gpu: bool, left: Value, right: Value) -> Value:
    return b.icmp_unsigned("<", left, right)


def multiply_high(b: Builder, on_gpu: bool, left: Value, right: Value) -> Value:
    if on_gpu:
        return call(b, "llvm.nvvm.mulhi.ull", I64, left, right)
    wide = ir.IntType(128)
    return b.trunc(b.lshr(b.mul(b.zext(left, wide), b.zext(right, wide)), wide(64)), I64)


def leading_zeros(b: Builder, on_gpu: bool, value: Value) -> Value:
    return b.ctlz(value, I1(0))


def trailing_zeros(b: Builder, on_gpu: bool, value: Value) -> Value:
    return b.cttz(value, I1(0))


def count_ones(b: Builder, on_gpu: bool, value: Value) -> Value:
    return b.ctpop(value)


def float_bits(b: Builder, on_gpu: bool, value: Value) -> Value:
    return b.bitcast(value, I64)


def float_from_bits(b: Builder, on_gpu: bool, bits: Value) -> Value:
    return b.bitcast(bits, F64)


def _update(b: Builder, on_gpu: bool, operation: str, words: Value, index: Value, value: Value) -> Value:
    pointer = element(b, words, index, value.type)
    if on_gpu:
        return b.atomic_rmw(operation, pointer, value, "monotonic")
    old = b.load(pointer)
    if operation in ("min", "max"):
        new = b.select(b.icmp_signed("<" if operation == "min" else ">", value, old), value, old)
    else:
        new = getattr(b, operation)(old, value)
    b.store(new, pointer)
    return old


def atomic_add(b: Builder, on_gpu: bool, words: Value, index: Value, value: Value) -> Value:
    return _update(b, on_gpu, "add", words, index, value)


def atomic_add_float(b: Builder, on_gpu: bool, words: Value, index: Value, value: Value) -> Value:
    if on_gpu:
        return call(b, "llvm.nvvm.atomic.load.add.f64.p0f64", F64, element(b, words, index, F64), value)
    return _update(b, on_gpu, "fadd", words, index, value)


def atomic_min(b: Builder, on_gpu: bool, words: Value, index: Value, value: Value) -> Value:
    return _update(b, on_gpu, "min", words, index, value)


def atomic_max(b: Builder, on_gpu: bool, words: Value, index: Value, value: Value) -> Value:
    return _update(b, on_gpu, "max", words, index, value)


def atomic_swap_if(b: Builder, on_gpu: bool, words: Value, index: Value, expected: Value, value: Value) -> Value:
    pointer = element(b, words, index, I64)
    if on_gpu:
        return b.extract_value(b.cmpxchg(pointer, expected, value, "monotonic", "monotonic"), 0)
    old = b.load(pointer)
    b.store(b.select(b.icmp_signed("==", old, expected), value, old), pointer)
    return old


def atomic_load(b: Builder, on_gpu: bool, words: Value, index: Value) -> Value:
    if not on_gpu:
        return b.load(element(b, words, index, I64))
    # NVVM has no atomic load, and llvmlite no volatile one.
    address = b.add(words, b.shl(index, I64(3)))
    return b.asm(ir.FunctionType(I64, [I64]), "ld.volatile.u64 $0, [$1];", "=l,l,~{memory}", [address], True)
