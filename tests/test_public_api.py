"""The public API is for ever, so any change to it must show as a change to public_api.txt."""

import importlib
import inspect
import re
from pathlib import Path

from streamgpu import Job
from streamgpu.cluster.client import RemoteJob
from streamgpu.dsl.stream import KeyedStream, Output, WindowedStream
from streamgpu.expr.api import ListFunctions, StringFunctions, Then, TimeFunctions, When
from streamgpu.runtime.control.job import LocalJob

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = "streamgpu", "streamgpu.connectors", "streamgpu.operators", "streamgpu.testing"
RETURNED = KeyedStream, Output, WindowedStream, When, Then, StringFunctions, TimeFunctions, ListFunctions
"""Users call their methods, but never name them."""
MADE_BY_THE_ENGINE = {
    *("Collector", "Context", "DeviceBatch", "DeviceColumn", "Expr", "Job", "KeyedState", "ListState", "Report"),
    *("Savepoint", "State", "Stream", "TupleCollector", *(each.__name__ for each in RETURNED)),
}
"""Their constructors' arguments are private."""


def exported():
    modules = map(importlib.import_module, MODULES)
    return {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}


def arguments(function):
    given = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in given]))


def members(kind):
    """By name, the arguments of each method, or nothing for an attribute."""
    ours = [each for each in kind.__mro__ if each.__module__.startswith("streamgpu")]
    names = {name for each in ours for name in (*vars(each), *inspect.get_annotations(each))}
    names |= {name for each in ours for name in re.findall(r"self\.(\w+)(?::.*)? = ", inspect.getsource(each))}
    found = {name: getattr(kind, name, None) for name in sorted(names) if not name.startswith("_")}
    return {name: arguments(member) if inspect.isfunction(member) else "" for name, member in found.items()}


def surface():
    public = exported() | {each.__name__: each for each in RETURNED}
    for name, value in public.items():
        if not inspect.isclass(value):
            yield name + arguments(value)
            continue
        base = next((each for each in value.__mro__[1:] if each in public.values()), None)
        made_by_users = value.__name__ not in MADE_BY_THE_ENGINE and inspect.isfunction(value.__init__)
        yield name + (arguments(value.__init__) if made_by_users else "") + (f" is a {base.__name__}" if base else "")
        inherited = members(base) if base else {}
        yield from (f"    .{each}{given}" for each, given in members(value).items() if inherited.get(each) != given)


def test_names_arguments_and_defaults_are_those_that_were_released():
    assert list(surface()) == PINNED.read_text().splitlines()


def test_a_job_has_the_same_members_wherever_it_runs():
    assert members(LocalJob) == members(RemoteJob) == members(Job)


def test_the_manual_has_every_name():
    manual = set(re.findall(r"\w+", " ".join(page.read_text() for page in PINNED.parents[1].glob("docs/*.md"))))
    names = re.findall(r"^(?:streamgpu[\w.]*| +)\.(\w+)", PINNED.read_text(), re.M)
    assert [name for name in names if name not in manual] == []
