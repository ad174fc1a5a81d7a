"""Reports what this machine has, and checks that each device computes correctly."""

import importlib.metadata
import os
import platform

from streamgpu.core.errors import DeviceError, StreamError, missing_extra
from streamgpu.devices.known_answer import check_known_answers
from streamgpu.devices.registry import get_device, gpu_count, has_gpu_extra
from streamgpu.kernels import cache

_PACKAGES = ("streamgpu", "pyarrow", "numpy", "numba", "aiokafka", "uvloop")
_GPU_PACKAGES = ("numba-cuda", "cuda-bindings", "cupy-cuda13x", "nvidia-ml-py")
_EXTRAS = {
    "cluster": ("A cluster", ("ray", "tblib")),
    "protobuf": ("Protobuf", ("protobuf", "grpcio-tools", "googleapis-common-protos")),
    "postgres": ("Postgres", ("psycopg",)),
    "delta": ("Delta", ("deltalake",)),
    "iceberg": ("Iceberg", ("pyiceberg",)),
    "onnx": ("An ONNX model", ("onnxruntime",)),
    "onnx-gpu": ("An ONNX model on a GPU", ("onnxruntime-gpu",)),
    "text": ("The job that matches text", ("tokenizers", "huggingface-hub")),
    "plots": ("Plotting", ("matplotlib",)),
}


def run_doctor() -> bool:
    """Return whether every device that is present passed."""
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"Packages: {_versions(_PACKAGES)}")
    extra = f"installed ({_versions(_GPU_PACKAGES)})" if has_gpu_extra() else missing_extra("CUDA", "gpu")
    print(f"Extras:\n  gpu: {extra}")
    for name, (purpose, packages) in _EXTRAS.items():
        whole = all(map(_version, packages))
        print(f"  {name}: {f'installed ({_versions(packages)})' if whole else missing_extra(purpose, name)}")
    print("Devices:")
    names = ["cpu", *([f"cuda:{number}" for number in range(gpu_count())] or ["cuda"]), "emulated"]
    passed = [_check(name) for name in names]
    print(f"Kernel cache: {_cache()}")
    return all(passed)


def _check(name: str) -> bool:
    found = name.startswith("cuda:") and has_gpu_extra()  # Opening a GPU runs the check, so its failure counts.
    try:
        device = get_device(name)
        found = True
        check_known_answers(device)
    except StreamError as error:
        if found or not isinstance(error, DeviceError):
            print(f"  {name}: FAILED: {error}")
            return False
        print(f"  {name}: not available: {error}")
        return True
    print(f"  {name}: {device.describe()}; the known-answer check passed", flush=True)
    return True


def _cache() -> str:
    folder = cache.folder()
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        return f"{folder} cannot be written, so every run compiles. Set STREAMGPU_CACHE to a folder."
    sizes = [entry.stat().st_size for entry in folder.iterdir() if not entry.name.startswith(".")]
    return f"{folder}, {len(sizes)} entries, {sum(sizes) / 1e6:.1f} MB. It is safe to delete."


def _versions(packages: tuple[str, ...]) -> str:
    return ", ".join(f"{package} {_version(package) or '(not installed)'}" for package in packages)


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
