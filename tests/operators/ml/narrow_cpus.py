"""The search's product as other CPUs get it, for `test_search.py`. Only the compiler imports this."""

import llvmlite.binding as llvm

from streamgpu.operators.ml.lowering import bound_group_in


def in_avx2(builder, on_gpu, *arguments):
    bound_group_in(builder, 256 if llvm.get_host_cpu_features().get("avx2") else 0, *arguments)


def in_any(builder, on_gpu, *arguments):
    bound_group_in(builder, 0, *arguments)
