"""Compiled code on disk. Entries are written atomically and carry a checksum, so runs may share a folder."""

import hashlib
import logging
import os
import tempfile
from pathlib import Path

_CHECKSUM_BYTES = 32
_log = logging.getLogger("streamgpu")
_warned: set[Path] = set()


def folder() -> Path:
    chosen = os.environ.get("STREAMGPU_CACHE")
    return Path(chosen) if chosen else Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "streamgpu"


def get(key: str) -> bytes | None:
    """Return None for an entry that is absent or damaged: either is compiled again."""
    try:
        stored = (folder() / key).read_bytes()
    except OSError:
        return None
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def put(key: str, code: bytes) -> None:
    """A folder that cannot be written costs start-up time and nothing else, so it is a warning."""
    home = folder()
    try:
        home.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile(dir=home, prefix=".", delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, home / key)
    except OSError as error:
        if home not in _warned:
            _warned.add(home)
            _log.warning("Kernels cannot be cached in %s (%s). Set STREAMGPU_CACHE to a folder.", home, error.strerror)
