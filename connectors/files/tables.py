"""Refuses folders that look like plain Parquet, but are a table whose log says which files count."""

import os
from collections.abc import Iterable

from streamgpu.connectors.files.formats import format_by_extension
from streamgpu.connectors.files.remote import ObjectPath
from streamgpu.core.errors import ConnectorError

_DELTA_LOG = "_delta_log"


def refuse_delta_table(paths: Iterable[str], format: str | None) -> None:
    """Look in each folder above the Parquet files among `paths`, since a path may name one partition of a table."""
    seen: set[str] = set()
    for path in {
        os.path.dirname(path): path for path in paths if (format or format_by_extension(path)) == "parquet"
    }.values():
        remote = isinstance(path, ObjectPath)
        folder = path if remote else os.path.abspath(path)
        for levels in range(1, folder.count("/") - remote):
            if (folder := os.path.dirname(folder)) in seen:
                break
            seen.add(folder)
            if (
                path.has_beside(levels, _DELTA_LOG)
                if isinstance(path, ObjectPath)
                else os.path.isdir(f"{folder}/{_DELTA_LOG}")
            ):
                raise ConnectorError(
                    f'"{folder}" is a Delta table, whose folder also keeps files that were removed or replaced. Read '
                    "it with DeltaSpout."
                )
