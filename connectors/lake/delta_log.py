"""Opens Delta tables, and reads the parts of their log that deltalake does not show."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow.parquet as pq

from streamgpu.connectors.files.paths import local_path
from streamgpu.core.errors import ConnectorError
from streamgpu.core.location import mistake

if TYPE_CHECKING:
    from deltalake import DeltaTable

LOG = "_delta_log"
_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(\..+)?\.(parquet|json)")

Action = dict[str, Any]


def table_folder(path: Any) -> str:
    """Return the user's path as an absolute one, which means the same in another process."""
    folder = os.path.abspath(local_path(path, "path", "a local folder"))
    if escape := re.search("%[0-9a-fA-F]{2}", os.path.realpath(folder)):
        raise mistake(f'deltalake takes "{escape[0]}" in "{folder}" for an escape. Choose another folder.')
    return folder


def table_uri(root: str) -> str:
    return Path(root).absolute().as_uri()


def load_table(root: str, version: int | None = None) -> "DeltaTable":
    from deltalake import DeltaTable

    return DeltaTable(table_uri(root), version=version)


@contextlib.contextmanager
def delta_errors(failure: str) -> Iterator[None]:
    """Turn deltalake's errors into a ConnectorError that starts with `failure`."""
    from deltalake.exceptions import DeltaError

    try:
        yield
    except Exception as error:
        if not (isinstance(error, DeltaError | OSError) or type(error) is Exception):  # It raises that too.
            raise
        raise ConnectorError(f"{failure}: {error}") from error


def commit_path(root: str, version: int) -> str:
    return os.path.join(root, LOG, f"{version:020d}.json")


def read_actions(path: str) -> list[Action]:
    with open(path, "rb") as file:
        try:
            return [json.loads(line) for line in file if line.strip()]
        except ValueError as error:
            raise ConnectorError(f'"{path}" is damaged: {error}') from error


def transactions(root: str) -> dict[str, int]:
    """Return the version of each application's last transaction. deltalake can only look one up by its name."""
    folder = os.path.join(root, LOG)
    names = sorted(os.listdir(folder))
    checkpoints = [match for name in names if (match := _CHECKPOINT.fullmatch(name))]
    last = max((int(match[1]) for match in checkpoints), default=-1)
    commits = [name for name in names if (match := _COMMIT.fullmatch(name)) and int(match[1]) > last]
    found: dict[str, int] = {}
    for name in [*(match[0] for match in checkpoints if int(match[1]) == last), *commits]:
        if (path := os.path.join(folder, name)).endswith(".json"):
            entries = [action["txn"] for action in read_actions(path) if "txn" in action]
        else:
            with pq.ParquetFile(path) as file:
                entries = [entry for column in file.read(["txn"]).columns for entry in column.drop_null().to_pylist()]
        found |= {entry["appId"]: entry["version"] for entry in entries}
    return found
