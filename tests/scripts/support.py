"""Runs scripts of SQL in the working folder."""

import json
import sys
from pathlib import Path

import pytest

from streamgpu.cli.loading import load_topology
from streamgpu.core import masking


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """A script leaves its folder on the module path, and its secrets with the masker."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(masking, "_KNOWN", [])


def load(script, *params):
    Path("job.sql").write_text(script)
    return load_topology(Path("job.sql"), params)


def run(script, *params, **options):
    return load(script, *params).run(device="cpu", threads=1, **options)


def options(**given):
    """A WITH clause. In a name, one underscore is a dot and two are a hyphen."""
    pairs = (f"'{name.replace('__', '-').replace('_', '.')}' = '{value}'" for name, value in given.items())
    return f"WITH ({', '.join(pairs)})"


def files(path, format="json", **more):
    return options(connector="filesystem", path=path, format=format, **more)


def write_lines(path, *rows):
    with open(path, "a") as file:
        file.writelines(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows)


def read_lines(folder):
    return [json.loads(line) for file in sorted(Path(folder).glob("*.jsonl")) for line in file.read_text().splitlines()]
