"""The names that rotation gives to a file: `app.log.1`, `app.log-20240229.gz`, `app.1.log`, `app.log.old`."""

import os
import re

_STAMP = r"[._-]\d[\d._:T-]*"
_STAMPED = re.compile(rf"(.+?\.[A-Za-z]\w*?)({_STAMP})")
_COMPRESSED = re.compile(r"\.(?:gz|zstd?|bz2|lz4|xz)$", re.IGNORECASE)
_LARGEST_COUNT = 999
"""A larger number in a name is a date."""


def uncompressed(path: str) -> str:
    """Return the name less its `.gz`, `.zst` or the like."""
    return _COMPRESSED.sub("", path)


def unstamped(path: str) -> str:
    """Return `app.log` for `app.log.1.gz`, and any other name less its `.gz`."""
    folder, name = os.path.split(uncompressed(path))
    match = _STAMPED.fullmatch(name)
    return os.path.join(folder, match[1] if match else name)


def stem_of(home: str) -> str:
    """What all the rotated names of `home` start with."""
    return os.path.splitext(unstamped(home))[0]


def is_generation(path: str, home: str) -> bool:
    """Whether `path` is `home` with a number or a date after it, which nothing but rotation makes."""
    return path != home and unstamped(path) == home != uncompressed(path)


def is_infixed(path: str, home: str) -> bool:
    """Whether it has one before the extension, as files that have nothing to do with each other often do."""
    stem, extension = os.path.splitext(home)
    infix = uncompressed(path).removeprefix(stem).removesuffix(extension)
    return uncompressed(path) == stem + infix + extension and re.fullmatch(_STAMP, infix) is not None


def may_be_copy(path: str, home: str) -> bool:
    """Whether a file of this name is taken for a copy of one that was at `home`, if its content agrees."""
    base = unstamped(home)
    return path not in (home, base) and (path.startswith(base) or is_infixed(path, base))


def recency(path: str, home: str) -> tuple[int, ...]:
    """Sorts the rotated names of `home`, oldest first: counts go up with age, and dates go down."""
    stamp = os.path.basename(path).removeprefix(os.path.basename(stem_of(home)))
    numbers = tuple(map(int, re.findall(r"(?<![A-Za-z])\d+", stamp)))
    return (-numbers[0],) if len(numbers) == 1 and numbers[0] <= _LARGEST_COUNT else numbers
