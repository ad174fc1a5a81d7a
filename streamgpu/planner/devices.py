"""Chooses each stage's device, and says why.

A device that a bolt or the run names is used as it is. Under "auto", a stage gets a GPU only if it does enough
arithmetic for each byte that it would copy. Looking for a GPU starts CUDA, so a job with no such stage
never looks.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from streamgpu.columns.column import WORD_BYTES
from streamgpu.core.errors import TopologyError
from streamgpu.core.location import mistake
from streamgpu.core.sizes import format_size
from streamgpu.devices.base import Lease
from streamgpu.devices.cuda.quotas import CudaQuota
from streamgpu.devices.registry import UsableGpus, get_device, usable_gpus
from streamgpu.expr.program import Filter
from streamgpu.expr.resolve import Typed
from streamgpu.expr.syntax import walk
from streamgpu.expr.terms import Compute, ReadColumn
from streamgpu.expr.types import Family, family_of
from streamgpu.formats.base import DecodingSpout
from streamgpu.operators.spec import RowCost
from streamgpu.planner.graph import Graph, Node, Port
from streamgpu.planner.logical import Process, Read
from streamgpu.planner.plan import ProgramExec, SpecExec, Stage
from streamgpu.scheduler.model import Cluster

CPU, AUTO = "cpu", "auto"

GPU_OPERATIONS_PER_BYTE = 30
"""A host feeds a GPU some 10 GB a second, in which time 16 cores do some 100 G operations. So the two are level at
about 10 operations a byte, and a GPU is taken where it should be three times as fast."""
_HEADROOM = 2
"""What a stage keeps on a GPU may fill half of the memory. Its batches need the rest."""

Choice = tuple[str, str]
"""A device, and the reason for it."""
GpuFinder = Callable[[Graph, int], UsableGpus]
"""Gives the GPUs on which a topology could have so many bytes."""

_DECODING_OPERATIONS_PER_BYTE = 4
_ENCODED_VALUE_BYTES = 16
"""Of one value in a record, with its name and punctuation."""
_TEXT_BYTES = 32
_COSTLY_OPERATIONS = 40
"""Of a logarithm, a sine, a search of a string or a user's function."""


@dataclass
class AutoChoices:
    """The devices that "auto" chose for a job's stages."""

    by_stage: dict[str, Choice] = field(default_factory=dict)
    gpu_bytes: dict[str, int] = field(default_factory=dict)
    """The stages that the scheduler may put on a GPU, with the memory that each needs there."""
    warning: str | None = None
    """Why a GPU that is there is not used, though the job would gain from it."""


def canonical(device: str) -> str:
    return "cuda:0" if device == "cuda" else device


def is_automatic(node: Node, run_device: str) -> bool:
    return run_device == AUTO and node.device in (None, AUTO)


def choose_device(node: Node, run_device: str, automatic: Mapping[str, Choice]) -> Choice:
    """Return the device of the stage that `node` heads. `automatic` is empty until the stages have been estimated."""
    if node.device is not None and node.device != AUTO:
        return canonical(node.device), f"{node} asks for it"
    if run_device != AUTO:
        return canonical(run_device), "the run asks for it"
    return automatic.get(node.name, (CPU, "no GPU is asked for"))


def choose_automatically(graph: Graph, stages: Sequence[Stage], find_gpus: GpuFinder) -> AutoChoices:
    """Choose for each stage that names no device. `find_gpus` is called once at most."""
    choices, gains, needs = AutoChoices(), {}, {}
    for stage in (each for each in stages if is_automatic(each.head, AUTO)):
        found = estimate(stage)
        work = f"about {_rounded(found.operations_per_byte)} operations for each byte copied"
        if isinstance(stage.head.step, Process) and stage.head.step.on_device:
            # Its code may be written for NumPy, which cannot read a GPU's columns.
            choices.by_stage[stage.name] = CPU, "a DeviceBolt gets a GPU only if the bolt or the run names one"
        elif not found.operations_per_byte:
            choices.by_stage[stage.name] = CPU, "it has too little arithmetic for a GPU"
        elif found.operations_per_byte < GPU_OPERATIONS_PER_BYTE:
            choices.by_stage[stage.name] = CPU, f"{work}, and a GPU pays from {GPU_OPERATIONS_PER_BYTE}"
        else:
            gains[stage.name], needs[stage.name] = work, _HEADROOM * found.resident_bytes
    if not gains:
        return choices
    gpus = find_gpus(graph, sum(needs.values()))
    for name, work in gains.items():
        if gpus.names:
            choices.by_stage[name] = gpus.names[0], f"{work}, and a GPU pays from {GPU_OPERATIONS_PER_BYTE}"
        else:
            choices.by_stage[name] = CPU, f"{work} would suit a GPU, but {gpus.reason}"
    if gpus.present and not gpus.names:
        choices.warning = f'Topology "{graph.name}" would gain from a GPU, but runs on the CPU: {gpus.reason}'
    else:
        choices.gpu_bytes = needs  # A cluster that has no GPU may be joined by one.
    return choices


def no_gpus(graph: Graph, needed_bytes: int) -> UsableGpus:
    """For a plan that is made for its stages alone, such as a worker's, which is told where its tasks run."""
    return UsableGpus((), "none was looked for", present=False)


def local_gpus(graph: Graph, needed_bytes: int) -> UsableGpus:
    found = usable_gpus()
    if not found.names:
        return found
    return _with_room({name: _room_bytes(name, graph) for name in found.names}, graph, needed_bytes)


def cluster_gpus(cluster: Cluster, graph: Graph, needed_bytes: int) -> UsableGpus:
    """A cluster lists only the GPUs that its workers can use, and itself warns of the others."""
    room = [each.memory_bytes for each in cluster.processors if each.slot.device == "cuda:0"]
    if not room:
        return UsableGpus((), "no worker has a usable one", present=False)
    # The queue sets a memory_limit aside on one GPU, so the limit itself must fit.
    return _with_room({"cuda:0": max(room) if max(room) >= (graph.memory_limit_bytes or 0) else 0}, graph, needed_bytes)


def require_host(node: Node) -> None:
    if node.device not in (None, AUTO, CPU):
        raise mistake(
            f'{node} asks for device="{node.device}", but a Bolt is Python and has no kernel to run there. '
            "Leave its device out: the built-in bolts around it follow the run's.",
            node.where,
        )


def _room_bytes(name: str, graph: Graph) -> int:
    """Ask the GPU to admit the topology, as its run will. Return what it could then hold, or 0 if it is refused."""
    try:
        room = get_device(name).quota(Lease(graph.name, limit_bytes=graph.memory_limit_bytes))
    except TopologyError:
        return 0
    assert isinstance(room, CudaQuota)
    capacity_bytes = room.capacity_bytes
    room.close()
    return capacity_bytes


def _with_room(room_bytes: Mapping[str, int], graph: Graph, needed_bytes: int) -> UsableGpus:
    limit = graph.memory_limit_bytes
    if limit is not None and limit < needed_bytes:
        return UsableGpus((), f"it needs {format_size(needed_bytes)} there, which is over its memory_limit")
    if names := tuple(name for name, room in room_bytes.items() if room and room >= needed_bytes):
        return UsableGpus(names)
    name = max(room_bytes, key=room_bytes.__getitem__)
    if not room_bytes[name]:
        return UsableGpus((), f"{name} has too little memory left for {'its memory_limit' if limit else 'it'}")
    return UsableGpus((), f"it needs {format_size(needed_bytes)} of {name}, which has {format_size(room_bytes[name])}")


def _rounded(number: float) -> str:
    """To two digits, and never up, so that a figure below the threshold is not shown as the threshold."""
    if number < 10:
        return f"{max(int(number * 10), 1) / 10:g}"
    unit = 10 ** (len(str(int(number))) - 2)
    return f"{int(number) // unit * unit:,}"


@dataclass(frozen=True)
class StageEstimate:
    """The figures by which "auto" chooses a stage's device."""

    operations_per_byte: float
    resident_bytes: int


def estimate(stage: Stage) -> StageEstimate:
    """Estimate a stage's arithmetic for each byte that running it on a GPU would copy.

    The figures are rough, and need only tell a decoder or a filter (under 10) from a large vector search (over 50).
    Every bolt is taken to see every row, since the planner cannot know how many rows a filter keeps.
    """
    operators = [link.operator for link in stage.links()]
    parts = [_decoding(stage), _expressions(each for each in operators if isinstance(each, ProgramExec))]
    parts += [each.spec.work(each.use) for each in operators if isinstance(each, SpecExec)]
    copied_bytes = sum(part.copied_bytes for part in parts)
    operations = sum(part.operations for part in parts)
    return StageEstimate(operations / max(copied_bytes, WORD_BYTES), sum(part.resident_bytes for part in parts))


def _decoding(stage: Stage) -> RowCost:
    """A decoder that runs in kernels is sent whole records, with the columns that nothing reads."""
    step = stage.head.step
    if not (isinstance(step, Read) and isinstance(step.spout, DecodingSpout)):
        return RowCost()
    if not step.spout.make_decoder(stage.decoded).on_device:
        return RowCost()
    record_bytes = _ENCODED_VALUE_BYTES * sum(map(_value_count, Port(stage.head).schema.types))
    return RowCost(_DECODING_OPERATIONS_PER_BYTE * record_bytes, record_bytes)


def _value_count(type: pa.DataType) -> int:
    if pa.types.is_struct(type):
        return sum(_value_count(field.type) for field in type)
    return int(type.list_size) * _value_count(type.value_type) if pa.types.is_fixed_size_list(type) else 1


def _expressions(programs: Iterable[ProgramExec]) -> RowCost:
    """A column is copied once, however many expressions use it. One that is only passed on is not copied."""
    operations = 0
    copied: dict[tuple[str, ...], pa.DataType] = {}
    for name, typed in _computed(programs):
        for term in walk([typed.term], lambda term: term.args):
            if isinstance(term.op, Compute):
                operations += _COSTLY_OPERATIONS if term.op.costly else 1
            elif isinstance(term.op, ReadColumn):
                copied[term.op.path] = term.type
        if name is not None:
            copied[name,] = typed.type
    is_text = [family_of(type) in (Family.TEXT, Family.BINARY) for type in copied.values()]
    return RowCost(operations, sum(_TEXT_BYTES if each else WORD_BYTES for each in is_text))


def _computed(programs: Iterable[ProgramExec]) -> Iterator[tuple[str | None, Typed]]:
    """Yield each computed column with its name, and each predicate with none."""
    for step in (step for program in programs for step in program.steps):
        if isinstance(step, Filter):
            yield None, step.predicate
        else:
            yield from ((name, typed) for name, typed in step.columns.items() if typed.path is None)
