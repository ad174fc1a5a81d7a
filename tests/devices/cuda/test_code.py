"""Kernels compile for real GPUs, and mean there what they mean on the CPU."""

import importlib
import itertools
import marshal
import math
import pkgutil
import re
import struct

import numpy as np
import pytest

import streamgpu
from streamgpu.core.errors import EngineError
from streamgpu.devices.cuda import code
from streamgpu.devices.known_answer import known_answers
from streamgpu.formats.json.lines import find_lines
from streamgpu.formats.json.records import decode_json
from streamgpu.kernels.kernel import Kernel, KernelFunction, generate
from streamgpu.kernels.lang import INT_MAX, INT_MIN, signed
from streamgpu.operators.ml.search import search_section_on_cpu
from tests.devices.support import add_one, own_device

EM_CUDA = 190
CPU_ONLY = decode_json, find_lines, search_section_on_cpu
"""They use the CPU's vectors, and a GPU has kernels of its own for their work."""


def package_kernels():
    found = {}
    for module in pkgutil.walk_packages(streamgpu.__path__, "streamgpu."):
        if not module.name.startswith("streamgpu.kernels.compiler") and not module.name.endswith("__main__"):
            values = vars(importlib.import_module(module.name)).values()
            found |= {value.digest: value for value in values if isinstance(value, Kernel)}
    return [kernel for kernel in found.values() if kernel not in CPU_ONLY]


def architecture(cubin):
    """Read the ELF header, whose flags have the sm in their second byte."""
    (machine,), (flags,) = struct.unpack_from("<H", cubin, 18), struct.unpack_from("<I", cubin, 48)
    assert (cubin[:4], machine) == (b"\x7fELF", EM_CUDA)
    return flags >> 8 & 0xFF


def asks_for_floats(kernel):
    """Whether a float is named anywhere in it. If not, one in its PTX comes from Numba unifying types."""

    def names_a_float(function):
        body = marshal.loads(function.code)
        values = [*body.co_consts, *function.names.values()]
        return (
            any(name in ("float", "math") for name in body.co_names)
            or any(isinstance(value, float) for value in values)
            or any(getattr(value, "returns", None) in ("float", "Floats", "Float32s", "Single") for value in values)
            or any(names_a_float(value) for value in values if isinstance(value, KernelFunction))
        )

    return bool({"float", "Floats", "Float32s"} & set(kernel.parameters)) or names_a_float(kernel.entry)


@pytest.mark.slow
def test_every_kernel_of_the_package_assembles_and_has_no_stray_float():
    kernels = package_kernels()
    assert known_answers in kernels
    for sm in code.CHECKED_SMS:
        assert {architecture(cubin) for cubin in code.cubins(kernels, sm)} == {sm}
    texts = zip(kernels, code.ptx(kernels), strict=True)
    assert [kernel.name for kernel, text in texts if ".f64" in text and not asks_for_floats(kernel)] == []


@pytest.mark.slow
def test_a_stray_float_would_be_noticed():
    stray = generate("stray", "def stray(out: Longs) -> None:\n    out[0] = int(out[1] / 3)\n")
    assert ".f64" in code.ptx([stray])[0]
    assert not asks_for_floats(stray)


@pytest.mark.slow
@pytest.mark.parametrize("sm", [code.OLDEST_SM, 89, 100, 120])
def test_other_gpus_get_a_cubin_too(sm):
    assert architecture(code.cubins([known_answers], sm)[0]) == sm


@pytest.mark.slow
def test_every_parameter_is_8_bytes():
    [declared] = re.findall(r"\.entry \w+\((.*?)\)", code.ptx([known_answers])[0], re.S)
    assert re.findall(r"\.param \.(\w+)", declared) == ["u64", "f64", "u64", "u64", "u64", "u64", "u64"]


@pytest.mark.slow
def test_a_profiler_can_tell_kernels_apart():
    foreign = generate("größe", "def größe(out: Longs) -> None:\n    out[0] = 1\n")
    names = [b"streamgpu_add_one", b"streamgpu_known_answers", b"streamgpu_gr__e"]
    cubins = code.cubins([add_one, known_answers, foreign], 90)
    assert [re.findall(rb"\.text\.(streamgpu\w+)", cubin)[0] for cubin in cubins] == names


@pytest.mark.slow
def test_the_assembler_says_what_it_refuses():
    text = code.ptx([add_one])[0].replace("ret;", "nonsense;")
    with pytest.raises(EngineError, match=r"(?s)add_one did not assemble for sm_80.*nonsense"):
        code.assemble(text, 80, "add_one")


@pytest.mark.slow
@pytest.mark.parametrize(("switch", "wanted"), [("1", [".sm_80", ".sm_90"]), ("", [".sm_90"])])
def test_a_switch_assembles_whatever_the_emulated_device_loads(switch, wanted, tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMGPU_CACHE", str(tmp_path))
    monkeypatch.setenv("STREAMGPU_ASSEMBLE", switch)
    own_device().prepare([add_one])
    assert sorted(path.suffix for path in tmp_path.glob("add_one-*.sm_*")) == wanted


EXACT = ["x * y + z", "z - x * y", "x / y", "x % y", "x // y", "math.sqrt(abs(x))", "math.copysign(x, y)", "float(a)"]
NEAR = [
    *(f"math.{name}(x)" for name in ("sin", "cos", "tan", "atan", "tanh", "erf")),
    *(f"math.{name}(abs(x))" for name in ("log", "log2", "log10", "log1p")),
    "math.exp(z)", "math.expm1(z)", "math.asin(z / 64)", "math.atan2(x, y)", "abs(x) ** (z / 64)",
]  # fmt: skip
WHOLE = [
    "math.floor(z)", "math.ceil(z)", "math.trunc(z)", "round(z)", "int(z)", "math.isinf(x * x)",
    "a // b", "a % b", "a // 1000", "a * b", "a >> (b & 63)", "min(a, b)", "abs(a)",
]  # fmt: skip
FORMULAS = generate(
    "formulas",
    "def formulas(rows: int, floats: Floats, ints: Longs, reals: Floats, wholes: Longs) -> None:\n"
    "    for i in range(thread_index(), rows, thread_count()):\n"
    "        x, y, z, a, b = floats[3 * i], floats[3 * i + 1], floats[3 * i + 2], ints[2 * i], ints[2 * i + 1]\n"
    + "".join(f"        reals[{at} * rows + i] = {text}\n" for at, text in enumerate(EXACT + NEAR))
    + "".join(f"        wholes[{at} * rows + i] = {text}\n" for at, text in enumerate(WHOLE)),
)


@pytest.mark.slow
def test_arithmetic_equals_pythons_and_maths_is_within_two_units(stream):
    random = np.random.default_rng(0)
    edges = [0.1, 10.0, -1.0, 2.5, 1e-30, 1e22, -1e200]
    pairs = [*itertools.product(edges, edges), *random.normal(size=(300, 2)) * 10.0 ** random.integers(-4, 9, (300, 2))]
    small = [-1.0, 0.5, 1.5, 2.5, -2.5, *random.uniform(-60, 60, len(pairs) - 5)]
    floats = np.column_stack([pairs, small])
    ints = random.integers(INT_MIN, INT_MAX, (len(pairs), 2)) >> random.integers(0, 60, (len(pairs), 2))
    ints[ints == 0] = 3
    rows = len(pairs)
    reals, wholes = stream.allocate(8 * rows * len(EXACT + NEAR)), stream.allocate(8 * rows * len(WHOLE))

    stream.launch(FORMULAS, rows, rows, stream.upload(floats), stream.upload(ints), reals, wholes)

    scopes = [dict(zip("xyzab", f + i, strict=True)) for f, i in zip(floats.tolist(), ints.tolist(), strict=True)]
    wanted = {text: [eval(text, {"math": math}, scope) for scope in scopes] for text in EXACT + NEAR + WHOLE}
    for text, found in zip(EXACT + NEAR, stream.download_array(reals, np.float64).reshape(-1, rows), strict=True):
        units = np.abs(found.view(np.int64) - np.array(wanted[text]).view(np.int64))
        assert units.max() <= (2 if text in NEAR else 0), text
    for text, found in zip(WHOLE, stream.download_array(wholes).reshape(-1, rows), strict=True):
        assert found.tolist() == [signed(value % 2**64) for value in wanted[text]], text
