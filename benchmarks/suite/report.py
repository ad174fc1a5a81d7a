"""Writes the tables and the chart of docs/benchmarks.md."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.jobs.flink.nexmark import QUERIES
from benchmarks.suite.bench import RATE
from benchmarks.suite.figures import Figure, median

_BEGIN, _END = "<!-- Written by python -m benchmarks -->\n", "<!-- End of what it writes -->\n"
_TIMES, _DAGGER = "\N{MULTIPLICATION SIGN}", "\N{DAGGER}"
_NEXMARK_TARGET = 12


def write(page: Path, figures: Sequence[Figure]) -> None:
    before, _, rest = page.read_text().partition(_BEGIN)
    machine, *others = dict.fromkeys(figure.machine for figure in figures)
    chart = page.with_suffix(".svg")
    main = [
        figure if figure.machine == machine else dataclasses.replace(figure, work=f"{figure.work} {_DAGGER}")
        for figure in summary(figures)
    ]
    elsewhere = f" Rows marked {_DAGGER} are from an earlier run, on {'; '.join(others)}." if others else ""
    parts = [f"Measured on {machine}.{elsewhere}"]
    if rates := [
        figure for figure in main if figure.unit == RATE and figure.theirs and not figure.beside.startswith("Itself")
    ]:
        _draw(chart, rates)
        parts.append(f"![Our events per CPU-second over each peer's]({chart.name})")
    parts.append(table(main))
    if queries := [figure for figure in figures if figure.row == "nexmark"]:
        parts += ["### Nexmark", table(sorted(queries, key=lambda figure: int(figure.work[1:])))]
    if links := _other_figures(page):
        parts += ["### On other pages", ", ".join(links) + "."]
    page.write_text(before + _BEGIN + "\n" + "\n\n".join(parts) + "\n\n" + _END + rest.split(_END)[1])


def _other_figures(page: Path) -> list[str]:
    texts = {other.name: other.read_text() for other in sorted(page.parent.glob("*.md")) if other != page}
    titles = {name: text.partition("\n")[0].lstrip("# ") for name, text in texts.items() if "# Figures\n" in text}
    return [f"[{title}]({name}#figures)" for name, title in titles.items()]


def summary(figures: Sequence[Figure]) -> list[Figure]:
    """With Nexmark's queries replaced by their geometric mean, and the one on which we do worst."""
    queries = [figure for figure in figures if figure.row == "nexmark" and figure.theirs]
    result = []
    for figure in figures:
        if figure.row != "nexmark":
            result.append(figure)
        elif queries and figure is queries[0]:
            ours = [statistics.geometric_mean(median(each.ours) for each in queries)]
            theirs = [statistics.geometric_mean(median(each.theirs) for each in queries)]
            count = "all" if len(queries) == len(QUERIES) else f"only {len(queries)} of"
            work = f"Nexmark, geometric mean of {count} {len(QUERIES)} queries"
            result.append(dataclasses.replace(figure, work=work, ours=ours, theirs=theirs, target=_NEXMARK_TARGET))
            worst = min(queries, key=lambda each: each.value)
            result.append(dataclasses.replace(worst, work=f"Nexmark, our worst query ({worst.work})"))
    return result


def table(figures: Sequence[Figure]) -> str:
    head = "| Work | Unit | streamgpu | Beside | Theirs | Ratio | Target | Result |\n"
    return head + "| --- | --- | ---: | --- | ---: | ---: | --- | --- |\n" + "\n".join(map(line, figures))


def line(figure: Figure) -> str:
    theirs, ratio = (_number(median(figure.theirs)), _number(figure.value, _TIMES)) if figure.theirs else ("", "")
    target = verdict = ""
    if figure.target is not None:
        target = f"at {'most' if figure.at_most else 'least'} {figure.target:g}{_TIMES if figure.theirs else ''}"
        verdict = "met" if figure.met else "**missed**"
    cells = [figure.work, figure.unit, _number(median(figure.ours)), figure.beside, theirs, ratio, target, verdict]
    return "| " + " | ".join(cells) + " |"


def _number(value: float, sign: str = "") -> str:
    """To three digits, with no exponent."""
    if math.isnan(value):
        return "too brief to measure"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value or 100)))}f}{sign}"


def _draw(path: Path, figures: Sequence[Figure]) -> None:
    import matplotlib
    from matplotlib.figure import Figure as Canvas

    canvas = Canvas(figsize=(10, 1.3 + 0.3 * len(figures)), layout="constrained")
    axes = canvas.subplots()
    places, ratios = range(len(figures)), [figure.value for figure in figures]
    colours = ["#d55e00" if figure.met is False else "#0072b2" for figure in figures]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, height=0.6, color=colours)
    targets = [math.nan if figure.target is None else figure.target for figure in figures]
    axes.plot(targets, places, "|", color="black", markersize=15, markeredgewidth=2, label="Target")
    for place, figure in enumerate(figures):
        end = max(figure.value, figure.target or 1, 1)
        axes.annotate(_number(figure.value, _TIMES), (end, place), (6, 0), textcoords="offset points", va="center")
    axes.set_yticks(places, [f"{figure.work}: {figure.beside}" for figure in figures], fontsize=9)
    axes.set(xscale="log", xlim=(min(0.9, 0.8 * min(ratios)), 3 * max(*ratios, *(f.target or 1 for f in figures))))
    axes.set(xlabel="Our events per CPU-second, over the peer's", ylim=(len(figures) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}" + _TIMES)
    axes.xaxis.set_minor_formatter("")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with matplotlib.rc_context(
        {"svg.fonttype": "none", "svg.hashsalt": "benchmarks"}
    ):  # The same figures, the same file.
        canvas.savefig(path, metadata={"Date": None, "Creator": None})
