"""Gets a topology out of a user's file, of Python or of SQL."""

import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from streamgpu.core.errors import StreamError, TopologyError, suggest
from streamgpu.scripts.advice import advising_in_sql
from streamgpu.topology import BEING_LOADED, Topology

_MODULE = "streamgpu_job"
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def load_topology(file: Path, params: Sequence[str]) -> Topology:
    """Return what the file's `build(**params)` does, or else its `topology`, or the job of a script of SQL."""
    given = split_params(params)
    if not is_script(file):
        return _load(file, _MODULE, lambda names: given)
    topology, used = _load_script(file, given)
    for name in given.keys() - used:
        raise TopologyError(f'{file} has no parameter "{name}". {suggest(name, used)}'.rstrip())
    return topology


def load_topologies(files: Sequence[Path], params: Sequence[str]) -> list[Topology]:
    """Each parameter goes to the files whose `build` takes it."""
    if len(files) == 1:
        return [load_topology(files[0], params)]
    given, used = split_params(params), set[str]()

    def taken_by(names: Mapping[str, Any]) -> Mapping[str, str]:
        known = inspect.signature(names["build"]).parameters if callable(names.get("build")) else dict[str, Any]()
        any_name = any(each.kind is each.VAR_KEYWORD for each in known.values())
        taken = {name: text for name, text in given.items() if any_name or name in known}
        used.update(taken)
        return taken

    topologies = []
    for number, file in enumerate(files, 1):
        if is_script(file):
            topology, mentioned = _load_script(file, given)
            used.update(mentioned)
        else:
            topology = _load(file, f"{_MODULE}_{number}", taken_by)
        topologies.append(topology)
    for name in given.keys() - used:
        raise TopologyError(f'no build() in {", ".join(map(str, files))} has a parameter "{name}".')
    return topologies


def is_script(file: Path) -> bool:
    return file.suffix.lower() == ".sql"


def read_script(file: Path) -> str:
    """Return a script's text. The modules of its functions are then sought beside it."""
    try:
        text = _read(file).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise TopologyError(f"{file} is not UTF-8, from byte {error.start:,} on.") from None
    sys.path.insert(0, str(file.resolve().parent))
    return text.replace("\r\n", "\n")


def _load_script(file: Path, given: Mapping[str, str]) -> tuple[Topology, set[str]]:
    """Return its job, and the names of its parameters. The parser takes long to import, so only a script does."""
    from streamgpu.scripts.jobs import topology_of
    from streamgpu.scripts.session import ScriptSession, parameters_of
    from streamgpu.sql.errors import SqlText

    session, loading = ScriptSession(given), BEING_LOADED.set(True)
    try:
        statements = session.parse(SqlText(read_script(file), str(file)))
        with advising_in_sql():
            return topology_of(statements, session, file.stem), parameters_of(statements)
    finally:
        BEING_LOADED.reset(loading)


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise TopologyError(f"{file} cannot be read: {error.strerror}.") from None


def _load(file: Path, module_name: str, given: Callable[[Mapping[str, Any]], Mapping[str, str]]) -> Topology:
    """`given` takes the file's names, and returns its parameters."""
    source = _read(file)
    module = sys.modules[module_name] = types.ModuleType(module_name)
    module.__file__ = str(file.resolve())
    sys.path.insert(0, str(file.resolve().parent))  # As Python does for a script, so that it can import its neighbours.
    loading = BEING_LOADED.set(True)
    try:
        exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
        return _find(file, vars(module), given(vars(module)))
    except StreamError:
        raise
    except Exception as error:
        raise TopologyError(f"{file} raised {type(error).__name__}: {error}") from error
    finally:
        BEING_LOADED.reset(loading)


def _find(file: Path, names: Mapping[str, Any], given: Mapping[str, str]) -> Topology:
    topology, build = names.get("topology"), names.get("build")
    if callable(build) and (given or not isinstance(topology, Topology)):
        topology = build(**_arguments(file, build, given))
        if not isinstance(topology, Topology):
            raise TopologyError(f"build() in {file} returned {type(topology).__name__}, not a Topology.")
    elif not isinstance(topology, Topology):
        raise TopologyError(f"{file} needs a Topology named `topology`, or a function `build` that returns one.")
    elif given:
        raise TopologyError(f"--param is for a function `build`, which {file} does not have.")
    return topology


def split_params(params: Sequence[str]) -> dict[str, str]:
    given = {}
    for param in params:
        name, equals, value = param.partition("=")
        if not equals or not name:
            raise TopologyError("each --param must read name=value.")
        given[name] = value
    return given


def _arguments(file: Path, build: Callable[..., Any], given: Mapping[str, str]) -> dict[str, Any]:
    every = inspect.signature(build).parameters.values()
    known = {each.name: each for each in every if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    if not any(each.kind is each.VAR_KEYWORD for each in every):
        for name in given.keys() - known.keys():
            takes = ", ".join(known) or "none"
            raise TopologyError(f'build() in {file} has no parameter "{name}". {suggest(name, known)}It takes {takes}.')
    missing = [name for name, each in known.items() if each.default is each.empty and name not in given]
    if missing:
        raise TopologyError(f"build() in {file} needs {' '.join(f'--param {name}=...' for name in missing)}")
    return {name: _convert(known[name], text) if name in known else text for name, text in given.items()}


def _convert(parameter: inspect.Parameter, text: str) -> Any:
    """A parameter whose annotation, or else whose default, is an int, a float or a bool gets one."""
    hint = type(parameter.default) if parameter.annotation is parameter.empty else parameter.annotation
    options = hint.split("|") if isinstance(hint, str) else [getattr(each, "__name__", "") for each in _options(hint)]
    kinds = {option.strip() for option in options} - {"None", "NoneType"}
    readers: dict[str, Callable[[str], Any]] = {
        "int": int,
        "float": float,
        "bool": lambda word: _BOOLEANS[word.lower()],
    }
    if len(kinds) != 1 or (kind := kinds.pop()) not in readers:
        return text
    try:
        return readers[kind](text)
    except (KeyError, ValueError):
        raise TopologyError(
            f'--param {parameter.name} must be {"an" if kind == "int" else "a"} {kind}, not "{text}".'
        ) from None


def _options(hint: Any) -> Sequence[Any]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else [hint]
