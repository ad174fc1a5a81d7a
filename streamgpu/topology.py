"""A job: spouts, bolts and sinks, and the calls that run it.

The runtime, SQL, the dashboard and the cluster are imported only by the calls that need them, to keep start-up short.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal

from streamgpu.core.bolt import Bolt
from streamgpu.core.location import mistake
from streamgpu.core.options import ExplainOptions, RunOptions, keywords_of
from streamgpu.core.sizes import parse_size
from streamgpu.core.spout import Spout
from streamgpu.core.terminal import escape
from streamgpu.core.time import Duration, parse_duration
from streamgpu.devices.cpu import core_count
from streamgpu.dsl import checks
from streamgpu.dsl.builder import BoltBuilder, add_node, free_name
from streamgpu.dsl.changes import spout_changes
from streamgpu.dsl.event_time import spout_time
from streamgpu.dsl.stream import Input, Stream
from streamgpu.expr.api import Expr
from streamgpu.operators.python.collector import MAIN
from streamgpu.planner.devices import local_gpus
from streamgpu.planner.graph import LATE, REJECTED, REJECTED_SCHEMA, Graph
from streamgpu.planner.logical import Process, Read
from streamgpu.planner.lowering import make_plan
from streamgpu.planner.rules.operators import choose_operators
from streamgpu.runtime.assignment import MOST_TASKS
from streamgpu.scheduler.dispatch import PRIORITIES

if TYPE_CHECKING:
    from streamgpu.runtime.control.job import Job
    from streamgpu.runtime.control.report import Report
    from streamgpu.sql.catalog import Catalog

BEING_LOADED = ContextVar("being_loaded", default=False)
"""Whether the command line is importing a job's file."""
_MAX_KEY_GROUPS = 1 << 15
_log = logging.getLogger("streamgpu")


class Topology:
    """A streaming job: a graph of spouts, bolts and sinks.

    `latency` is the target from a spout's read to a sink's write, apart from waits for windows.

    Keys are hashed into `key_groups` groups, which is the most tasks that a keyed bolt can have. The bolts'
    state may take `memory_limit`, such as "2GB": by default, a quarter of the machine's memory.

    Beside other topologies, its `priority` is "realtime", "normal" or "batch", and `share` is the part of a device
    that is kept for it.
    """

    def __init__(
        self,
        name: str,
        *,
        latency: Duration = "100ms",
        priority: Literal["realtime", "normal", "batch"] = "normal",
        share: float | None = None,
        key_groups: int = 256,
        memory_limit: int | str | None = None,
    ) -> None:
        self._graph = Graph(
            checks.name(name, "a topology's name"),
            parse_duration(latency, "latency"),
            checks.count(key_groups, "key_groups", _MAX_KEY_GROUPS),
            None if memory_limit is None else parse_size(memory_limit, "memory_limit"),
            priority=_priority(priority),
            share=_share(share),
        )
        self._catalog: Catalog | None = None

    def __repr__(self) -> str:
        return f'<Topology "{self.name}" of {", ".join(node.name for node in self._graph.nodes) or "nothing"}>'

    def _repr_svg_(self) -> str | None:
        """Notebooks draw it."""
        from streamgpu.web.pictures import svg

        return svg(choose_operators(self._graph)) if self._graph.nodes else None

    @property
    def name(self) -> str:
        return self._graph.name

    def spout(
        self,
        name: str,
        spout: Spout,
        *,
        event_time: str | Expr | None = None,
        time_unit: Literal["s", "ms", "us", "ns"] | None = None,
        max_delay: Duration | None = None,
        max_ahead: Duration | None = None,
        max_leap: Duration = "366d",
        idle_timeout: Duration | None = None,
        late: Literal["stop", "drop"] = "stop",
        parallelism: int | None = None,
    ) -> Stream:
        """Add a source.

        `event_time` is a column or an expression: a timestamp, a date, text, or a number since the epoch in
        `time_unit`, which by default is "ms" for integers and "s" for floats.

        A row is late if it is more than `max_delay` behind an earlier row of its partition.
        It stays in the stream, and only a step that can no longer take it leaves it out. If many are dropped so, the
        run stops, unless `late="drop"`.

        A row stamped over `max_ahead` after the moment of reading is rejected. One that is over `max_leap` ahead of its
        partition does not move the watermark until 100 in a row agree. A partition that has been at its end for
        `idle_timeout` no longer holds windows open.
        `parallelism` is how many chunks are decoded at once: by default, one for each thread.
        """
        who = f'spout "{free_name(self._graph, name)}"'
        checks.instance(spout, Spout, who)
        spout = spout.for_topology(self.name, name)
        schema = checks.schema(getattr(spout, "schema", None), f"the schema of {who}")
        if late not in ("stop", "drop"):
            raise mistake(f'late={late!r} must be "stop" or "drop". To keep late rows, read a stream\'s .late.')
        time = spout_time(who, schema, event_time, time_unit, max_delay, max_ahead, idle_timeout, max_leap)
        step = Read(spout, time, late == "stop")
        schemas = {MAIN: schema, LATE: schema, REJECTED: REJECTED_SCHEMA}
        tasks = checks.optional_count(parallelism, "parallelism")
        port = add_node(self._graph, name, step, (), schemas, tasks)
        if spout.changelog is not None:
            table = BoltBuilder(self._graph, port, free_name(self._graph, f"{name}-table"))
            port = spout_changes(table, spout.changelog)
        return Stream(self, port)

    def bolt(
        self, name: str, bolt: Bolt, *inputs: Input | Stream, parallelism: int = 1, device: str | None = None
    ) -> Stream:
        """Add a bolt that reads `inputs`, each a stream with its grouping. A bare stream is shuffled."""
        who = f'bolt "{free_name(self._graph, name)}"'
        checks.instance(bolt, Bolt, who)
        checks.plain_methods(bolt, Bolt, who)
        if not inputs or not all(isinstance(each, Input | Stream) for each in inputs):
            raise mistake(f"{who} needs one or more inputs, such as stream.shuffle_grouping().")
        edges = [(each.shuffle_grouping() if isinstance(each, Stream) else each)._edge for each in inputs]
        schema = edges[0].source.schema
        if bolt.schema is not None:
            schema = checks.schema(bolt.schema, f"the schema of {who}")
        elif any(edge.source.schema != schema for edge in edges):
            raise mistake(f"{who} has inputs with different columns, so it must declare its output's `schema`.")
        schemas = {MAIN: schema} | checks.outputs(bolt, who)
        keyed = any(edge.grouping and edge.grouping.kind == "fields" for edge in edges)
        most = checks.most_keyed_tasks(self._graph) if keyed else MOST_TASKS
        tasks = checks.count(parallelism, "parallelism", most)
        step = Process(bolt, checks.optional_duration(bolt.tick_every, "tick_every"))
        return Stream(self, add_node(self._graph, name, step, edges, schemas, tasks, device))

    def sql(
        self,
        query: str,
        parameters: Sequence[Any] | Mapping[str, Any] = (),
        *,
        name: str | None = None,
        functions: Mapping[str, Callable[..., Any]] | None = None,
    ) -> Stream:
        """Add a query in Flink's SQL, whose tables are this topology's spouts and named streams.

        `parameters` are the values of its `?`s in order, or of its `:name`s. `functions` are the `@sg.udf`s that it
        may call, by name. With a `name`, later queries can read the result, and the query's steps are named after it,
        so that their state outlives edits to other queries.
        """
        from streamgpu.sql.catalog import Catalog
        from streamgpu.sql.results import stream_of
        from streamgpu.sql.scope import Bindings

        checks.instance(query, str, "a query")
        if isinstance(parameters, str | bytes) or not isinstance(parameters, Sequence | Mapping):
            raise mistake(f"parameters must be a list or a dict of values, not {type(parameters).__name__}.")
        checks.instance(functions or {}, Mapping, "functions=, which gives each function by its name,")
        self._catalog = self._catalog or Catalog(self)
        return stream_of(self._catalog, query, name, Bindings(parameters, functions or {}))

    @keywords_of(RunOptions)
    def run(self, options: RunOptions) -> Report:
        """Run to the end of the input, or until Ctrl-C or SIGTERM stops it cleanly. A second signal ends it at once.

        `threads` is how many run the built-in bolts: by default, one for each core. `device` is "auto", "cpu",
        "cuda", "cuda:N" or "emulated". With `checkpoint`, a folder or URI, the job saves its state there every
        `checkpoint_interval` (10 s) and resumes from it. `at_end="suspend"` keeps windows open for a later run.
        `keep_checkpoints` (3) is how many stay.

        `restore_from` starts from a savepoint, from the checkpoint of that number, or from "STORE#NUMBER".
        `rename_state={"old": "new"}` carries a step's state over, and `drop_state=["name"]` discards it. Each of the
        three is carried out once, and can be left in place for later runs.

        `cluster` is the address of a Ray cluster, or "local" for a private one of `workers` processes. `scheduler`
        names the policy that places tasks there. `autoscale=False` leaves their numbers and places alone while it
        runs. `sharing` names the policy by which the topologies in one process share a device.

        `ui=True`, or a `ui_port`, serves a dashboard, health checks and metrics. With no `ui_token` it makes one, and
        prints the URL to open. The checks fail after `stall_after` (30 s) with no progress.
        """
        from streamgpu.runtime.control.signals import run_to_end

        return run_to_end(self._prepare(_checked(options)))

    @keywords_of(RunOptions)
    def start(self, options: RunOptions) -> Job:
        """Start in the background, with no signal handlers. On return its inputs are open."""
        job = self._prepare(_checked(options))
        job._launch()
        return job

    @keywords_of(ExplainOptions)
    def explain(self, options: ExplainOptions) -> str:
        """Say what `run` would run where, and why. `kernels=True` adds their source. No data is read."""
        return self._explain(_checked(options), options.kernels)

    def _explain(self, options: RunOptions, kernels: bool) -> str:
        from streamgpu.runtime.control.explaining import explain_placed

        cluster = None
        if options.cluster is not None:
            from streamgpu.cluster.client import survey

            cluster = survey(options.cluster, options.workers, self._graph, options.without_ui())
        return escape(explain_placed(self._graph, options, cluster, kernels))

    def _mermaid(self, options: RunOptions) -> str:
        from streamgpu.web.pictures import mermaid

        threads = options.threads or core_count()
        return escape(mermaid(make_plan(self._graph, threads=threads, device=options.device, find_gpus=local_gpus)))

    def _completed(self, options: RunOptions) -> RunOptions:
        """Add what the job itself says of its runs to the command line's options. Only a script says anything."""
        return options

    def _check(self, options: RunOptions) -> None:
        """Refuse, or warn of, what can be seen before the job is started."""
        if BEING_LOADED.get():
            raise mistake(
                "the streamgpu command runs this file's topology, so the file must not run it as well. "
                'Put this line under `if __name__ == "__main__":`.'
            )
        for node in make_plan(self._graph, threads=1, device=options.device).graph.unread_nodes:
            _log.warning("%s is left out, since nothing reads its output.\n  %s", node, node.where)
        if options.suspend_at_end and any(node.is_stateful for node in self._graph.nodes):
            for node in self._graph.nodes:
                if isinstance(node.step, Read) and node.step.time and node.step.time.max_delay_us is None:
                    _log.warning('%s has no max_delay, so with at_end="suspend" its windows stay open.', node)

    def _prepare(self, options: RunOptions) -> Job:
        self._check(options)
        job = self._make_job(options)
        if not options.wants_ui:
            return job
        from streamgpu.web.local import show
        from streamgpu.web.settings import WebSettings

        try:
            return show(job, WebSettings.of(options))
        except BaseException:
            job._abandon()
            raise

    def _make_job(self, options: RunOptions) -> Job:
        if options.cluster is None:
            from streamgpu.runtime.control.job import LocalJob

            return LocalJob(self._graph, options)
        from streamgpu.cluster.client import start

        return start(self._graph, options.without_ui(), options.cluster, options.workers)


def _checked(options: RunOptions) -> RunOptions:
    from streamgpu.dsl.options import checked

    return checked(options)


def _share(share: float | None) -> float | None:
    if share is not None and not (type(share) in (int, float) and 0 < share <= 1):
        raise mistake(f"share={share!r} must be a part of a device, above 0 and up to 1, such as 0.25.")
    return share


def _priority(priority: str) -> str:
    if priority not in PRIORITIES:
        raise mistake(f'priority={priority!r} must be "realtime", "normal" or "batch".')
    return priority
