"""Our cost with ten times the events, keys, columns or partitions. One process runs them all, to leave start-up out."""

from collections.abc import Iterator

from benchmarks.suite import processes
from benchmarks.suite.bench import Bench, Case
from benchmarks.suite.bids import Bids
from benchmarks.suite.engines import OURS
from benchmarks.suite.figures import Figure

_TEN_TIMES_THE_WORK, _THE_SAME_WORK = 12, 2
"""The most that the time may grow by."""


def growth(bench: Bench) -> Iterator[Figure]:
    def case(events: int, **shape: int) -> Case:
        return bench.case(OURS, Bids(bench.size(events), **shape))

    # The events in a window grow with the keys, so that as many rows come out.
    keys = [case(10_000_000, keys=1000 * per_ms, per_ms=per_ms) for per_ms in (10, 100, 1000)]
    steps = [
        ("events: 2 M to 20 M", case(2_000_000), case(20_000_000), _TEN_TIMES_THE_WORK),
        ("keys: 10,000 to 100,000", *keys[:2], _THE_SAME_WORK),
        ("keys: 100,000 to 1 M", *keys[1:], _THE_SAME_WORK),
        ("columns read: 3 to 30", case(2_000_000), case(2_000_000, further_columns=27), _TEN_TIMES_THE_WORK),
    ]
    for step in steps:
        yield _compare(bench, *step)


def partitions(bench: Bench) -> Iterator[Figure]:
    from benchmarks.suite.topics import broker

    with broker() as topics:
        case = bench.case(OURS, Bids(bench.size(4_000_000)))
        few, many = (topics.serving(case, partitions=count) for count in (4, 40))
        yield _compare(bench, "Kafka partitions: 4 to 40", few, many, _THE_SAME_WORK)


def _compare(bench: Bench, what: str, base: Case, tenfold: Case, target: float) -> Figure:
    with processes.started(OURS.program()) as ours:
        # The first round loads the kernels.
        _, *rounds = [
            [bench.run(case, ours).cpu_seconds for case in (base, tenfold)] for _ in range(1 + bench.rounds(3))
        ]
    before, after = map(list, zip(*rounds, strict=True))
    return Figure(f"Ten times the {what}", "CPU-seconds", after, "Itself before", before, target, at_most=True)
