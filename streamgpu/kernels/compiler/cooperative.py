"""The intrinsics of `lang` by which threads cooperate, in LLVM IR. On the CPU a thread has only itself to ask."""

import hashlib

from llvmlite import ir

from streamgpu.kernels.compiler.intrinsics import I1, I32, I64, Builder, Value, call, register
from streamgpu.kernels.lang import BLOCK_THREADS, WARP_THREADS

_SHARED_SPACE = 3
_BY_INDEX, _BALLOT = I32(0), I32(3)
"""Modes of NVVM's shuffle and vote."""
_VALUE_AND_FLAG = ir.LiteralStructType([I32, I1])
_VOID = ir.VoidType()


def block_index(b: Builder, on_gpu: bool) -> Value:
    return register(b, "ctaid") if on_gpu else I64(0)


def block_count(b: Builder, on_gpu: bool) -> Value:
    return register(b, "nctaid") if on_gpu else I64(1)


def block_thread(b: Builder, on_gpu: bool) -> Value:
    return register(b, "tid") if on_gpu else I64(0)


def block_size(b: Builder, on_gpu: bool) -> Value:
    return I64(BLOCK_THREADS if on_gpu else 1)


def lane_index(b: Builder, on_gpu: bool) -> Value:
    return b.and_(block_thread(b, on_gpu), I64(WARP_THREADS - 1))


def shared(b: Builder, on_gpu: bool, nbytes: int) -> Value:
    words = ir.ArrayType(I64, -(-nbytes // 8))
    if on_gpu:
        # Each function is a module of its own until they are linked, and their names must not meet.
        name = f"shared_{hashlib.sha256(b.function.name.encode()).hexdigest()[:12]}_{len(b.module.globals)}"
        memory = ir.GlobalVariable(b.module, words, name, _SHARED_SPACE)
        memory.initializer, memory.linkage, memory.align = words(ir.Undefined), "internal", 16
        return b.ptrtoint(b.addrspacecast(memory, words.as_pointer()), I64)
    with b.goto_entry_block():
        memory = b.alloca(words)
    memory.align = 16
    return b.ptrtoint(memory, I64)


def barrier(b: Builder, on_gpu: bool) -> None:
    if on_gpu:
        call(b, "llvm.nvvm.barrier0", _VOID)


def barrier_count(b: Builder, on_gpu: bool, flag: Value) -> Value:
    return b.zext(call(b, "llvm.nvvm.barrier0.popc", I32, b.zext(flag, I32)) if on_gpu else flag, I64)


def warp_barrier(b: Builder, on_gpu: bool, lanes: Value) -> None:
    if on_gpu:
        call(b, "llvm.nvvm.bar.warp.sync", _VOID, b.trunc(lanes, I32))


def ballot(b: Builder, on_gpu: bool, lanes: Value, flag: Value) -> Value:
    if not on_gpu:
        return b.zext(flag, I64)
    votes = call(b, "llvm.nvvm.vote.sync", _VALUE_AND_FLAG, b.trunc(lanes, I32), _BALLOT, flag)
    return b.zext(b.extract_value(votes, 0), I64)


def _shuffled(b: Builder, lanes: Value, value: Value, lane: Value) -> Value:
    given = b.trunc(lanes, I32), _BY_INDEX, b.trunc(value, I32), b.trunc(lane, I32), I32(WARP_THREADS - 1)
    return b.extract_value(call(b, "llvm.nvvm.shfl.sync.i32", _VALUE_AND_FLAG, *given), 0)


def shuffle(b: Builder, on_gpu: bool, lanes: Value, value: Value, lane: Value) -> Value:
    if not on_gpu:
        return value
    low, high = (b.zext(_shuffled(b, lanes, half, lane), I64) for half in (value, b.lshr(value, I64(32))))
    return b.or_(low, b.shl(high, I64(32)))


def shuffle32(b: Builder, on_gpu: bool, lanes: Value, value: Value, lane: Value) -> Value:
    return b.sext(_shuffled(b, lanes, value, lane) if on_gpu else b.trunc(value, I32), I64)


def match(b: Builder, on_gpu: bool, lanes: Value, value: Value) -> Value:
    return b.zext(call(b, "llvm.nvvm.match.any.sync.i64", I32, b.trunc(lanes, I32), value), I64) if on_gpu else I64(1)


def fence(b: Builder, on_gpu: bool) -> None:
    if on_gpu:
        b.asm(ir.FunctionType(_VOID, []), "fence.acq_rel.gpu;", "~{memory}", [], True)
