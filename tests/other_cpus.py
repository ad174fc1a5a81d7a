"""Compiles the CPU's kernels for an older model than this one, so that the code which that gets can be run here."""

from contextlib import contextmanager
from pathlib import Path

import pytest

from streamgpu.devices.cpu import CPU
from streamgpu.kernels import build, native

_AS_MODEL = """
import llvmlite.binding as llvm
llvm.get_host_cpu_name, llvm.get_host_cpu_features = lambda: {model!r}, llvm.targets.FeatureMap
"""


@contextmanager
def compiling_for(model, needs):
    """`model` is LLVM's name for it. The test is skipped unless this CPU has the flag that it `needs`."""
    details = Path("/proc/cpuinfo")
    if not details.exists() or needs not in details.read_text().split():
        pytest.skip(f"this CPU has no {needs}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "_START", _AS_MODEL.format(model=model) + build._START)
        patch.setattr(build, "_pool", pool := build._CompilerPool())
        patch.setattr(native, "host_target", lambda: build.CompileTarget("cpu", model))
        patch.setattr(CPU, "_loaded", {})
        try:
            yield
        finally:
            pool.close()
