"""What must be the same in every process of a job, each of which makes its own plan from a pickle."""

import functools
import hashlib
import importlib.metadata
import sys
from collections.abc import Mapping
from pathlib import Path

Versions = Mapping[str, str]
_PACKAGES = ("pyarrow", "numpy", "cloudpickle")


@functools.cache
def versions() -> Versions:
    found = {name: ".".join(importlib.metadata.version(name).split(".")[:2]) for name in _PACKAGES}
    return {"Python": "{}.{}".format(*sys.version_info), "streamgpu": _own_version(), **found}


def mismatch(ours: Versions, our_name: str, theirs: Versions, their_name: str) -> str | None:
    names = [name for name in ours if ours[name] != theirs.get(name)]
    if not names:
        return None
    here, there = (", ".join(f"{name} {each.get(name)}" for name in names) for each in (ours, theirs))
    return f"{our_name} has {here}, but {their_name} has {there}. Install the same versions on every node and client."


def _own_version() -> str:
    """A digest of the source, since a checkout changes while its number stays."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for folder in ("cluster", "core", "expr", "planner", "runtime", "state"):
        for file in sorted((root / folder).rglob("*.py")):
            digest.update(file.read_bytes())
    return f"source {digest.hexdigest()[:8]}"
