import pytest

from streamgpu.core.errors import DeviceError
from streamgpu.devices.cuda import code
from streamgpu.devices.known_answer import check_known_answers, check_replayed_answers
from tests.devices.support import own_device


def test_a_sound_device_passes(stream):
    assert check_known_answers(stream.device) is None
    assert check_replayed_answers(stream.device)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sound", "broken", "wrong"),
    [("mul.hi.u64", "mul.hi.s64", "integers"), ("mul.rn.f64", "mul.rz.f64", "floats"), (".max.s", ".max.u", "atomics")],
)
def test_a_miscompiled_instruction_is_found(sound, broken, wrong, monkeypatch):
    compile = code.ptx
    monkeypatch.setattr(code, "ptx", lambda kernels, sm: [text.replace(sound, broken) for text in compile(kernels)])
    with pytest.raises(DeviceError, match=f"wrong answers for {wrong}$"):
        check_known_answers(own_device())


@pytest.mark.slow
def test_a_kernel_that_is_wrong_only_in_a_graph_is_found(monkeypatch):
    rewrite = code.indirect
    monkeypatch.setattr(code, "indirect", lambda text: rewrite(text).replace("mul.hi.u64", "mul.hi.s64"))
    check_known_answers(device := own_device())
    with pytest.raises(DeviceError, match=r"wrong answers for replayed integers$"):
        check_replayed_answers(device)
