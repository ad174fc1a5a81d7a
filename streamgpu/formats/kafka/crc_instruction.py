"""The intrinsics of `crc` in LLVM IR. Only the compiler imports this."""

import functools

import llvmlite.binding as llvm

from streamgpu.kernels.compiler.intrinsics import I1, I32, I64, Builder, Value, call


@functools.cache
def _architecture() -> str | None:
    """Return "x86" or "arm" if this CPU has a CRC32C instruction."""
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if triple.startswith("x86_64") and features.get("crc32"):
        return "x86"
    return "arm" if triple.startswith(("aarch64", "arm64")) and features.get("crc") else None


def has_instruction(b: Builder, on_gpu: bool) -> Value:
    return I1(not on_gpu and _architecture() is not None)


def hardware_word(b: Builder, on_gpu: bool, crc: Value, word: Value) -> Value:
    architecture = None if on_gpu else _architecture()
    if architecture == "x86":
        return call(b, "llvm.x86.sse42.crc32.64.64", I64, crc, word)
    if architecture == "arm":
        return b.zext(call(b, "llvm.aarch64.crc32cx", I32, b.trunc(crc, I32), word), I64)
    return crc  # Never reached, since `has_instruction` is false.
