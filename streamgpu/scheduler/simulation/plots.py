"""Draws a scenario's figures as bars."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path

from streamgpu.core.errors import TopologyError, missing_extra

_FORMATS = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    """Refuse now what would otherwise fail only after the simulation."""
    if importlib.util.find_spec("matplotlib") is None:
        raise TopologyError(missing_extra("--plot", "plots"))
    if path.suffix.lower() not in _FORMATS:
        raise TopologyError(f"cannot draw {path}: its name must end in one of {', '.join(_FORMATS)}.")
    if not path.parent.is_dir():
        raise TopologyError(f"cannot draw {path}: there is no folder {path.parent}.")


def draw(path: Path, title: str, tables: Mapping[str, Mapping[str, Mapping[str, float]]]) -> None:
    """`tables` is by title, policy and figure. Each table is a row of panels, one for each figure."""
    from matplotlib.figure import Figure

    columns = max(len(figures) for table in tables.values() for figures in table.values())
    page = Figure(figsize=(1.5 + 2.8 * columns, 0.5 + 2.8 * len(tables)), layout="constrained")
    page.suptitle(title)
    for row, (heading, table) in zip(page.subfigures(len(tables), squeeze=False)[:, 0], tables.items(), strict=True):
        row.suptitle(heading, fontsize="medium")
        names = list(next(iter(table.values())))
        for panel, name in zip(row.subplots(1, len(names), sharey=True, squeeze=False)[0], names, strict=True):
            values = [figures[name] for figures in table.values()]
            panel.bar_label(panel.barh(list(table), values), fmt="%.4g", padding=2, fontsize="small")
            panel.set(xlabel=name.replace("_", " "), xlim=(0, max(values) * 1.3 or 1), ylim=(len(table) - 0.4, -0.6))
            panel.spines[["top", "right"]].set_visible(False)
    try:
        page.savefig(path)
    except OSError as error:
        raise TopologyError(f"cannot write {path}: {error.strerror}.") from None
