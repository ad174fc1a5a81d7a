"""Makes a plan's tasks, and the channels between them."""

import functools
from collections.abc import Mapping, Sequence

from streamgpu.core.time import AFTER_ALL_US
from streamgpu.planner.graph import Process, Read, Write
from streamgpu.planner.plan import Exchange, Plan, Stage
from streamgpu.runtime.bolt_task import BoltTask
from streamgpu.runtime.channel import Channel
from streamgpu.runtime.copies import copy_bolt
from streamgpu.runtime.feed import Feed
from streamgpu.runtime.pipeline import Pipeline
from streamgpu.runtime.receivers import MergeTask, Receiver
from streamgpu.runtime.sink_task import SinkTask
from streamgpu.runtime.spout_task import SpoutTask
from streamgpu.runtime.task import Surroundings, Task


def make_tasks(stage: Stage, around: Surroundings, feed: Feed | None) -> list[Task]:
    step, indices = stage.head.step, range(stage.tasks)
    if isinstance(step, Read):
        assert feed is not None
        return [SpoutTask(stage, index, around, feed) for index in indices]
    if isinstance(step, Process):
        return [BoltTask(stage, index, around, bolt) for index, bolt in enumerate(copy_bolt(stage.head, stage.tasks))]
    return [(SinkTask if isinstance(step, Write) else MergeTask)(stage, index, around) for index in indices]


def connect(plan: Plan, tasks: Mapping[Stage, Sequence[Task]], feeds: Mapping[Stage, Feed]) -> None:
    """Give every task its pipeline. The feeds must have started."""
    shared: dict[Exchange, Sequence[Channel]] = {}

    def channels(senders: Sequence[Task], exchange: Exchange) -> list[Channel]:
        wakers = [sender.wake for sender in senders]
        made = [task.inbox.connect(exchange.input, wakers) for task in tasks[exchange.to] if isinstance(task, Receiver)]
        for channel in made if exchange.is_timeless else ():
            channel.watermark_us = AFTER_ALL_US
        return made

    def channels_of(sender: Task, exchange: Exchange) -> Sequence[Channel]:
        if not exchange.ordered:
            return channels([sender], exchange)
        if exchange not in shared:
            shared[exchange] = channels(tasks[sender.stage], exchange)
            feeds[sender.stage].sequencer.add_ordered(exchange, shared[exchange])
        return shared[exchange]

    for stage, instances in tasks.items():
        for task in instances:
            connector = functools.partial(channels_of, task)
            task.pipeline = Pipeline(stage, task.site, plan.graph.key_groups, connector)
