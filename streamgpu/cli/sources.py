"""The commands that look at a source with no topology: `schema` and `peek`."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import pyarrow as pa
import typer

from streamgpu.cli.logs import reported
from streamgpu.cli.schema import as_python
from streamgpu.core.errors import TopologyError
from streamgpu.core.spout import Spout

KAFKA = "kafka://"


def _option(help: str) -> Any:
    return typer.Option(help=help, show_default=False)


def _spout(
    source: Annotated[str, typer.Argument(help="A file, folder, glob or Delta table, or kafka://HOST:PORT/TOPIC.")],
    format: Annotated[str | None, _option("As FileSpout or KafkaSpout takes it, such as csv.")] = None,
    registry: Annotated[str | None, _option("A topic's schema registry, as a URL.")] = None,
    encoding: Annotated[str | None, _option("Such as cp1252.")] = None,
    delimiter: Annotated[str | None, _option("One character, or \\t.")] = None,
    header: Annotated[int | None, _option("The CSV header's line, or 0 for none.")] = None,
    decimal: Annotated[str | None, _option("The decimal mark: , or .")] = None,
    date_order: Annotated[str | None, _option("dmy, mdy or ymd.")] = None,
    null_values: Annotated[list[str] | None, _option("A CSV cell that is null, in place of NA. Repeatable.")] = None,
    quoting: Annotated[bool | None, _option('Whether a " in a CSV file starts a quoted cell.')] = None,
    quoted_numbers: Annotated[bool, typer.Option("--quoted-numbers", help='Read JSON\'s "1" as a number.')] = False,
) -> Spout:
    from streamgpu.connectors import DeltaSpout, FileSpout, KafkaSpout

    options: dict[str, Any] = {
        "encoding": encoding,
        "delimiter": "\t" if delimiter == "\\t" else delimiter,
        "header": header,
        "decimal": decimal,
        "date_order": date_order,
        "null_values": null_values or None,
        "quoting": quoting,
        "quoted_numbers": quoted_numbers or None,
    }
    if not source.startswith(KAFKA):
        if registry is not None:
            raise typer.BadParameter("--registry applies only to a kafka:// source.")
        options["format"] = format
        if not os.path.isdir(os.path.join(source, "_delta_log")):
            return FileSpout(source, **options)
        if given := [name for name, value in options.items() if value is not None]:
            raise typer.BadParameter(f"--{given[0].replace('_', '-')} does not apply to a Delta table.")
        return DeltaSpout(source)
    if (address := _topic_at(source)) is None:
        raise typer.BadParameter("a topic is kafka://HOST:PORT/TOPIC. To sign in, make a KafkaSpout in Python.")
    servers, topic = address
    if given := [name for name, value in options.items() if value is not None]:
        raise typer.BadParameter(f"--{given[0].replace('_', '-')} applies only to files.")
    settings: dict[str, Any] = {"format": format or "json", "stop": "latest", "group": False}
    return KafkaSpout(topic, servers=servers, registry=registry, **settings)


def _topic_at(source: str) -> tuple[str, str] | None:
    """Return its servers and its name, or None if the address is malformed."""
    servers, _, topic = source.removeprefix(KAFKA).partition("/")
    return (servers, topic) if topic and "@" not in servers else None


def spout_at(source: str) -> Spout:
    """Return a spout with no options. It follows a topic, where `peek` stops at its present end."""
    if not source.startswith(KAFKA):
        return _spout(source)
    from streamgpu.connectors import KafkaSpout

    if (address := _topic_at(source)) is None:
        raise TopologyError("A topic is kafka://HOST:PORT/TOPIC. To sign in, use CREATE TABLE.")
    return KafkaSpout(address[1], servers=address[0], group=False)


def print_as_json(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    from streamgpu.connectors import ConsoleSink
    from streamgpu.core.bolt import Context

    (console := ConsoleSink()).open(Context("console", schema))
    for batch in batches:
        console.write(batch)


def _of_a_source(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the arguments of `_spout` in place of its first, which gets the spout."""
    shared, (_, *own) = inspect.signature(_spout).parameters, inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def call(**given: Any) -> None:
        with reported():
            command(_spout(**{name: given.pop(name) for name in shared}), **given)

    vars(call)["__signature__"] = inspect.Signature([*shared.values(), *own])
    call.__annotations__ = {**_spout.__annotations__, **command.__annotations__}
    return call


@_of_a_source
def schema(spout: Spout) -> None:
    """Print the schema that is inferred for a source, as Python to paste."""
    print(as_python(spout.schema))


@_of_a_source
def peek(spout: Spout, rows: Annotated[int, typer.Option("--rows", "-n", min=1, help="How many.")] = 10) -> None:
    """Print a source's first rows as they are read, each as a line of JSON."""
    from streamgpu.topology import Topology

    table = Topology("peek").spout("source", spout).head(rows, threads=1, device="cpu")
    print_as_json(table.schema, table.to_batches())
