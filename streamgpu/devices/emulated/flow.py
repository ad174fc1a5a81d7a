"""The basic blocks and loops of a PTX function, by which the emulated device counts instructions and sectors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from streamgpu.devices.emulated.ptx import Instruction, Label, Statement


@dataclass
class BasicBlock:
    """Statements that always run together. Only the first may be a label that is jumped to."""

    statements: list[Statement] = field(default_factory=list)
    loop: "Loop | None" = None
    """The innermost."""

    @property
    def instructions(self) -> list[Instruction]:
        return [each for each in self.statements if isinstance(each, Instruction)]


@dataclass(eq=False)
class Loop:
    """Blocks that can all reach each other. Each turn starts at `header`, the index of one of them."""

    header: int
    parent: "Loop | None"


def analyse(body: Sequence[Statement]) -> tuple[list[BasicBlock], list[Loop]]:
    """Return the blocks in their order, and the loops, each after the loop around it."""
    blocks = _split(body)
    successors, loops = _successors(blocks), []
    regions: list[tuple[set[int], Loop | None]] = [(set(range(len(blocks))), None)]
    for region, parent in regions:
        for members in _cycles(region, successors):
            entries = {to for at, targets in enumerate(successors) if at not in members for to in targets} & members
            loops.append(loop := Loop(min(entries or members), parent))
            for at in members:
                blocks[at].loop = loop
            regions.append((members - {loop.header}, loop))
    return blocks, loops


def _ends_block(statement: Statement) -> bool:
    return isinstance(statement, Instruction) and statement.name.partition(".")[0] in ("bra", "brx", "ret", "trap")


def _split(body: Sequence[Statement]) -> list[BasicBlock]:
    blocks = [BasicBlock()]
    for statement in body:
        if isinstance(statement, Label) and not statement.targets and blocks[-1].statements:
            blocks.append(BasicBlock())
        blocks[-1].statements.append(statement)
        if _ends_block(statement):
            blocks.append(BasicBlock())
    return blocks


def _successors(blocks: list[BasicBlock]) -> list[list[int]]:
    places: dict[str, int] = {}
    tables: dict[str, tuple[str, ...]] = {}
    for at, block in enumerate(blocks):
        for label in block.statements:
            if isinstance(label, Label):
                places[label.name], tables[label.name] = at, label.targets or (label.name,)
    successors = []
    for at, block in enumerate(blocks):
        jump = next(filter(_ends_block, block.instructions[-1:]), None)
        names = tables.get(jump.operands[-1], ()) if jump and jump.operands else ()
        falls = (jump is None or jump.guard is not None) and at + 1 < len(blocks)
        successors.append([places[name] for name in names] + [at + 1] * falls)
    reached, frontier = set(), [0]
    for at in frontier:
        if at not in reached:
            reached.add(at)
            frontier += successors[at]
    # A block that never runs would seem to be a way into the loop that follows it.
    return [targets if at in reached else [] for at, targets in enumerate(successors)]


def _cycles(region: set[int], successors: list[list[int]]) -> Iterator[set[int]]:
    """Yield the strongly connected components that have a cycle, by Kosaraju's algorithm."""
    finished: list[int] = []
    predecessors: dict[int, list[int]] = {at: [] for at in region}
    unseen = set(region)
    stack = [(at, False) for at in sorted(region, reverse=True)]
    while stack:
        at, is_done = stack.pop()
        if is_done:
            finished.append(at)
        elif at in unseen:
            unseen.remove(at)
            stack.append((at, True))
            for to in filter(region.__contains__, successors[at]):
                predecessors[to].append(at)
                stack.append((to, False))
    unplaced = set(region)
    for root in reversed(finished):
        members, reached = set(), [root]
        for at in reached:
            if at in unplaced:
                unplaced.remove(at)
                members.add(at)
                reached += predecessors[at]
        if len(members) > 1 or (members and root in successors[root]):
            yield members
