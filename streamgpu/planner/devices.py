"""Chooses each stage's device, and says why."""

from streamgpu.core.location import mistake
from streamgpu.devices.registry import gpu_count, has_gpu_extra
from streamgpu.planner.graph import Node

CPU, AUTO = "cpu", "auto"


def canonical(device: str) -> str:
    return "cuda:0" if device == "cuda" else device


def choose_device(node: Node, run_device: str, bytes_on_gpu: bool) -> tuple[str, str]:
    """`bytes_on_gpu` is whether the stage's input would be on a GPU anyway: decoded there, or sent from there."""
    if node.device not in (None, AUTO):
        assert node.device is not None
        return canonical(node.device), f"{node} asks for it"
    if run_device != AUTO:
        return canonical(run_device), "the run asks for it"
    if gpu_count() == 0:
        return CPU, "there is no GPU"
    if not has_gpu_extra():
        return CPU, 'there is a GPU, but the "gpu" extra is not installed'
    if bytes_on_gpu:
        return "cuda:0", "its input is decoded on the GPU, and stays there"
    return CPU, "its input is in Arrow on the host, and copying it would cost more than these kernels do"


def require_host(node: Node) -> None:
    if node.device not in (None, AUTO, CPU):
        raise mistake(
            f'{node} asks for device="{node.device}", but a Bolt is Python and has no kernel to run there. '
            "Leave its device out: the built-in bolts around it follow the run's.",
            node.where,
        )
