"""The intrinsics of `lang` in LLVM IR, for both machines. Pointers arrive as i64 addresses."""

from typing import Any

from llvmlite import ir

from streamgpu.kernels.lang import SCRATCH_BYTES

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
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


def register(b: Builder, name: str) -> Value:
    return b.zext(call(b, f"llvm.nvvm.read.ptx.sreg.{name}.x", I32), I64)


def thread_index(b: Builder, on_gpu: bool) -> Value:
    return b.add(b.mul(register(b, "ctaid"), register(b, "ntid")), register(b, "tid")) if on_gpu else I64(0)


def thread_count(b: Builder, on_gpu: bool) -> Value:
    return b.mul(register(b, "nctaid"), register(b, "ntid")) if on_gpu else I64(1)


def address_of(b: Builder, on_gpu: bool, address: Value) -> Value:
    return address


bytes_at = uint16s_at = int32s_at = longs_at = floats_at = float32s_at = address_of


def address_after(b: Builder, on_gpu: bool, address: Value, nbytes: Value) -> Value:
    return b.ptrtoint(element(b, address, nbytes, I8), I64)


def scratch(b: Builder, on_gpu: bool) -> Value:
    with b.goto_entry_block():
        memory = b.alloca(ir.ArrayType(I64, SCRATCH_BYTES // 8))
    return b.ptrtoint(memory, I64)


def load8(b: Builder, on_gpu: bool, data: Value, at: Value) -> Value:
    if not on_gpu:
        return b.load(b.bitcast(element(b, data, at, I8), I64.as_pointer()), align=1)
    # CUDA faults on an unaligned load, so join the aligned words that hold the first byte and the last.
    # Both are offsets from `data`, or the compiler would forget that it points to shared memory.
    past = b.and_(b.add(data, at), I64(7))
    first = element(b, data, b.sub(at, past), I8)
    last = b.gep(first, [b.and_(b.add(past, I64(7)), I64(8))])
    low, high = (b.load(b.bitcast(word, I64.as_pointer()), align=8) for word in (first, last))
    bits = b.shl(b.trunc(past, I32), I32(3))
    # Unlike LLVM's shift, that of PTX gives 0 for a count of 64.
    shift = ir.FunctionType(I64, [I64, I32]), "shl.b64 $0, $1, $2;", "=l,l,r"
    return b.or_(b.lshr(low, b.zext(bits, I64)), b.asm(*shift, [high, b.sub(I32(64), bits)], False))


def store8(b: Builder, on_gpu: bool, data: Value, at: Value, word: Value) -> None:
    b.store(word, b.bitcast(element(b, data, at, I8), I64.as_pointer()), align=1)


def _load_vector(b: Builder, first: Value, type: Any, count: int) -> Value:
    vector = b.load(b.bitcast(first, ir.VectorType(type, count).as_pointer()), align=16)
    values = ir.ArrayType(type, count)(ir.Undefined)
    for index in range(count):
        values = b.insert_value(values, b.extract_element(vector, I32(index)), index)
    return values


def load16(b: Builder, on_gpu: bool, data: Value, at: Value) -> Value:
    return _load_vector(b, element(b, data, at, I8), I64, 2)


def store16(b: Builder, on_gpu: bool, data: Value, at: Value, low: Value, high: Value) -> None:
    pair = ir.VectorType(I64, 2)
    vector = b.insert_element(b.insert_element(pair(ir.Undefined), low, I32(0)), high, I32(1))
    b.store(vector, b.bitcast(element(b, data, at, I8), pair.as_pointer()), align=16)


def load_singles(b: Builder, on_gpu: bool, values: Value, index: Value) -> Value:
    return _load_vector(b, element(b, values, index, F32), F32, 4)


def single(b: Builder, on_gpu: bool, value: Value) -> Value:
    return b.fptrunc(value, F32)


def multiply_add(b: Builder, on_gpu: bool, left: Value, right: Value, addend: Value) -> Value:
    return call(b, "llvm.nvvm.fma.rn.f" if on_gpu else "llvm.fma.f32", F32, left, right, addend)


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


def atomic_store(b: Builder, on_gpu: bool, words: Value, index: Value, value: Value) -> None:
    if not on_gpu:
        b.store(value, element(b, words, index, I64))
        return
    signature, address = ir.FunctionType(ir.VoidType(), [I64, I64]), b.add(words, b.shl(index, I64(3)))
    b.asm(signature, "st.relaxed.gpu.u64 [$0], $1;", "l,l,~{memory}", [address, value], True)
