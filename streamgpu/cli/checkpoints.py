"""`streamgpu checkpoints` and `streamgpu savepoint`. They may read a store while its job runs."""

import json
import sys
import textwrap
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from streamgpu.checkpoints.finder import CheckpointFinder
from streamgpu.checkpoints.savepoints import savepoint_from_store
from streamgpu.checkpoints.storage import find_storage
from streamgpu.checkpoints.survey import survey
from streamgpu.cli.cluster import savepoint_of_job
from streamgpu.cli.loading import load_topology
from streamgpu.cli.logs import print_table, reported
from streamgpu.cli.options import AsJson, File, Params, run_flags
from streamgpu.core.errors import StreamError
from streamgpu.core.options import RunOptions
from streamgpu.core.sizes import format_size
from streamgpu.core.terminal import escape, escape_line
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, to_datetime

if TYPE_CHECKING:
    from streamgpu.runtime.recovery.restore import RestorePlan

app = typer.Typer(help="Show what a checkpoint store holds, and what a job would restore.", no_args_is_help=True)

Store = Annotated[str, typer.Argument(help="The folder or URI that was given to --checkpoint.")]

_LISTED = ("number", "condition", "damage", "commit", "written_at", "status", "topology", "bytes", "new_bytes")
_SHOWN_PARTITIONS = 50
_OUTCOMES = {"keep": "kept", "empty": "starts empty", "drop": "discarded", "refuse": "REFUSED"}


@app.command("list")
def list_checkpoints(store: Store, as_json: AsJson = False) -> None:
    """List the checkpoints, oldest first, and check their files."""
    found = [{field: each.get(field) for field in _LISTED} for each in _survey(store, None)]
    if as_json:
        print(json.dumps(found, indent=2))
    elif not found:
        print("The store has no checkpoint yet.")
    else:
        print_table(
            ["Number", "Written (UTC)", "Status", "State", "New", "Commit", "Condition"], list(map(_row, found))
        )
        for each in found:
            for damage in each["damage"] or ():
                print(f"Checkpoint {each['number']} is damaged: {escape_line(damage)}.")


@app.command()
def inspect(
    store: Store,
    number: Annotated[int | None, typer.Argument(min=1, help="Which checkpoint.", show_default="the newest")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a checkpoint's positions, state and pending commits. Exits with 1 unless it is whole."""
    found = _survey(store, number)
    if number is None:
        found = [each for each in found if each["condition"] != "unfinished"]
    if not found:
        _fail(f"The store has no checkpoint {number or 'yet'}. `streamgpu checkpoints list` shows what it has.", 2)
    if as_json:
        print(json.dumps(found[-1], indent=2))
    else:
        _show(found[-1])
    raise typer.Exit(0 if found[-1]["condition"] == "whole" else 1)


# The options are checked before the store is known, and some of them need there to be one.
@app.command()
@run_flags("threads", "device", "restore_from", "rename_state", "drop_state", checkpoint="STORE")
def check(
    file: File,
    store: Annotated[str, typer.Argument(help="The folder or URI for --checkpoint, or a savepoint.")],
    params: Params = None,
    *,
    options: RunOptions,
    open_bolts: Annotated[
        bool, typer.Option("--open-bolts", help="Call your bolts' open(), to check the state that they declare.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Say what a restore would keep, start empty or refuse. It changes nothing, and exits with 1 on a refusal."""
    from streamgpu.runtime.control.checking import check_restore, unchecked

    with reported():
        topology = load_topology(file, params or [])
        graph = topology._graph
        found = check_restore(graph, topology._completed(replace(options, checkpoint=store)), open_bolts)
    if found.checkpoint is None:
        _fail(f'There is no checkpoint at "{find_storage(store).label}", so every step would start empty.', 2)
    is_refused, gaps = any(each.outcome == "refuse" for each in found.verdicts), unchecked(graph, found, open_bolts)
    if as_json:
        facts = {"restorable": not is_refused, "checkpoint": found.checkpoint.header.number, "repeats": found.notice}
        print(json.dumps(facts | {"steps": list(map(asdict, found.verdicts)), "not_checked": gaps}, indent=2))
    else:
        _show_check(found, gaps)
        print(f"\nA restore from checkpoint {found.checkpoint.header.number} would ", end="")
        print("be refused." if is_refused else "go ahead, as far as it was checked.")
    raise typer.Exit(int(is_refused))


def savepoint(
    source: Annotated[str, typer.Argument(help="A checkpoint store, or the name of a job on a cluster.")],
    path: Annotated[str, typer.Argument(help="A new folder or URI.")],
    number: Annotated[
        int | None, typer.Option(min=1, help="Which of a store's checkpoints.", show_default="the newest")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", envvar="STREAMGPU_CLUSTER", help="HOST:PORT of Ray's head node.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a whole copy of a job's state, which is never pruned, for a later --restore-from."""
    with reported():
        storage = find_storage(source)
        if CheckpointFinder.of(storage).listing.names:
            written = savepoint_from_store(storage, path, number)
        elif cluster is None or number is not None:
            _fail(f'There is no checkpoint store at "{storage.label}". For a job on a cluster, give --cluster.', 2)
        else:
            written = savepoint_of_job(cluster, source, path)
    print(json.dumps(asdict(written), indent=2) if as_json else escape(str(written)))


def _show_check(found: "RestorePlan", gaps: list[str]) -> None:
    if found.notice:
        print(escape(found.notice), end="\n\n")
    print_table(["Step", "Kind", "State"], [[each.name, each.kind, _OUTCOMES[each.outcome]] for each in found.verdicts])
    for title, notes in [*((each.name, each.notes) for each in found.verdicts), ("Not checked", gaps)]:
        if notes:
            print(f"\n{escape_line(title)}:", *(textwrap.indent(escape(note), "  ") for note in notes), sep="\n")


def _survey(store: str, number: int | None) -> list[dict[str, Any]]:
    try:
        storage = find_storage(store)
        found = survey(storage, number)
    except StreamError as error:
        _fail(f"{type(error).__name__}: {error}", 1)
    if found is None:
        _fail(f'There is no checkpoint store at "{storage.label}".', 2)
    return found


def _fail(message: str, status: int) -> NoReturn:
    print(escape(message), file=sys.stderr)
    raise typer.Exit(status)


def _row(found: dict[str, Any]) -> list[object]:
    sizes = [None if found[field] is None else format_size(found[field]) for field in ("bytes", "new_bytes")]
    written = found["written_at"] and _to_seconds(found["written_at"])
    return [found["number"], written, found["status"], *sizes, found["commit"], found["condition"]]


def _show(found: dict[str, Any]) -> None:
    print(f"Checkpoint {found['number']} is {found['condition']}.")
    for damage in found["damage"]:
        print(f"  {escape_line(damage)}")
    if "topology" not in found:
        return
    print(escape(f'Topology "{found["topology"]}", {found["status"]}, with {found["key_groups"]} key groups.'))
    print(
        f"Written {_to_seconds(found['written_at'])} UTC. State: {format_size(found['bytes'])}, "
        f"of which {format_size(found['new_bytes'])} is new."
    )
    for name, spout in found["spouts"].items():
        _show_spout(name, spout)
    parts = [
        [name, len(bolt["tasks"]), *_part_cells(part, bolt["parts"].get(part))]
        for name, bolt in found["bolts"].items()
        for part in bolt["parts"] or [None]
    ]
    if parts:
        print()
        print_table(["Bolt", "Tasks", "Part", "Rows", "Size", "Keys"], parts)
    if found["sinks"]:
        print()
        print_table(["Sink", "Commit"], [[name, _commit(sink)] for name, sink in found["sinks"].items()])


def _show_spout(name: str, spout: dict[str, Any]) -> None:
    print(f'\nSpout "{escape_line(name)}", watermark {_time(spout["watermark_us"]) or "none yet"}')
    partitions = sorted(spout["partitions"].items(), key=lambda item: item[1]["finished"])
    rows = [
        [name, _time(each["largest_us"]), "yes" if each["finished"] else "no", json.dumps(each["position"])]
        for name, each in partitions[:_SHOWN_PARTITIONS]
    ]
    print_table(["Partition", "Largest time", "Finished", "Position"], rows)
    if len(partitions) > len(rows):
        print(f"There are {len(partitions) - len(rows):,} more, which --json shows.")


def _part_cells(name: str | None, part: dict[str, Any] | None) -> list[object]:
    if part is None:
        return [None] * 4
    keys = "(per task)" if part["keys"] is None else ", ".join(part["keys"]) or None
    return [name, f"{part['rows']:,}", format_size(part["bytes"]), keys]


def _commit(sink: dict[str, Any]) -> str:
    return "pending" if sink["pending"] else "committed" if sink["prepared_bytes"] else "nothing to commit"


def _time(time_us: int) -> str | None:
    if time_us <= BEFORE_ALL_US:
        return None
    if time_us >= AFTER_ALL_US:
        return "at the end"
    moment = to_datetime(time_us)
    return f"{time_us} us" if moment is None else moment.isoformat().replace("+00:00", "Z")


def _to_seconds(written_at: str) -> str:
    return written_at.partition(".")[0].replace("T", " ")
