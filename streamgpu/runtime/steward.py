"""Does for a shard what may take time: the coordinator's orders, one after another, and its regular reports."""

from collections import deque
from typing import TYPE_CHECKING

from streamgpu.core.errors import EngineError, TopologyError
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US
from streamgpu.runtime import messages
from streamgpu.runtime.layout import Layout
from streamgpu.runtime.messages import Neighbour
from streamgpu.runtime.steppable import AGAIN, WHEN_WOKEN, Steppable, Steps

if TYPE_CHECKING:
    from streamgpu.runtime.shard import Shard

_REPORT_SECONDS = 0.2
_NEWS_SECONDS = 0.05
_ROUNDS_AHEAD = 4
"""News is stale by the time that it is used, so a neighbour is taken to have gone on at its rate for this many."""


class Steward(Steppable):
    name = "the job"
    own_thread = True

    def __init__(self, shard: "Shard") -> None:
        self._shard = shard
        self._orders: deque[object] = deque()
        self._heard: dict[tuple[str, str], Neighbour] = {}
        self._news: dict[tuple[str, str], Neighbour] = {}
        """The latest of each spout and worker, until it is heard."""
        self._listeners: dict[str, list[str]] = {}
        """For each spout: the other workers on which a spout of the same pace runs."""
        self._layout: Layout | None = None
        self._report_at = self._news_at = AGAIN

    def order(self, message: object) -> None:
        if isinstance(message, Neighbour):
            self._news[message.spout, message.worker] = message
        else:
            self._orders.append(message)
        self._shard.around.host.wake(self)

    def run(self) -> Steps:
        shard = self._shard
        while True:
            while self._orders:
                order = self._orders.popleft()
                if not isinstance(order, messages.Finish):
                    self._obey(order)
                    continue
                while shard.tasks:
                    yield WHEN_WOKEN
                shard.close_inputs()
                shard.report()
                shard.around.arrive("finished")
                return
            while self._news:
                self._hear(self._news.popitem()[1])
            yield self._keep_in_touch() if shard.around.remote else WHEN_WOKEN

    def _obey(self, order: object) -> None:
        shard, around = self._shard, self._shard.around
        feeds = [feed for feed in shard.feeds.values() if feed.epoch is not None]
        if isinstance(order, messages.Begin):
            around.job_id, around.restored, around.remote = order.job_id, order.restored, order.remote
            if order.witness is not None:
                order.witness.check(f'worker "{around.worker}"')
        elif isinstance(order, messages.Reserve):
            try:
                around.host.lane(order.device)
            except TopologyError as error:
                around.tell(messages.Refused(error))
            around.arrive("reserved")
        elif isinstance(order, messages.Prepare):
            shard.prepare(order.layout, order.before)
            self._meet(order.layout)
            shard.report()
            around.arrive("prepared")
        elif isinstance(order, messages.Launch):
            shard.launch()
        elif isinstance(order, messages.Inject):
            # Where a spout is new, it may have begun the next epoch before this order has come.
            for feed in (each for each in feeds if each.epoch and each.epoch.layout.epoch == order.epoch):
                if order.drain:
                    feed.drain()
                feed.order(order.barrier)
        elif isinstance(order, messages.Committed):
            for feed in feeds:
                feed.committed(shard.plan.graph.name)
        else:
            raise EngineError(f"a shard was sent a {type(order).__name__}")

    def _meet(self, layout: Layout) -> None:
        paces, worker = self._shard.paces, self._shard.around.worker
        for spout, other in self._heard:
            paces[spout].behind_us.pop((spout, other), None)
            paces[spout].watermarks_us.pop((spout, other), None)
        self._layout, self._heard = layout, {}
        for spout, pace in paces.items():
            every = (each for name in paces if paces[name] is pace for each in layout.stages[name].workers)
            self._listeners[spout] = [each for each in dict.fromkeys(every) if each != worker]

    def _keep_in_touch(self) -> float:
        shard = self._shard
        now = shard.around.clocks.monotonic()
        if now >= self._report_at:
            self._report_at = now + _REPORT_SECONDS
            shard.report()
        if not any(self._listeners.get(spout) for spout in shard.feeds):
            return self._report_at
        if now >= self._news_at:
            self._news_at = now + _NEWS_SECONDS
            for spout, feed in shard.feeds.items():
                news = feed.news()
                # Until the next epoch has begun, a listener may be new, and have no shard yet.
                if news is not None and self._layout is not None and news.epoch == self._layout.epoch:
                    for worker in self._listeners[spout]:
                        shard.around.send(worker, news)
        return min(self._report_at, self._news_at)

    def _hear(self, news: Neighbour) -> None:
        if self._layout is None or news.epoch != self._layout.epoch:
            return
        key, pace, feed = (news.spout, news.worker), self._shard.paces[news.spout], self._shard.feeds.get(news.spout)
        before_us, self._heard[key] = self._heard.get(key, news).behind_us, news
        moving = BEFORE_ALL_US < before_us < news.behind_us < AFTER_ALL_US
        pace.behind_us[key] = news.behind_us + (_ROUNDS_AHEAD * (news.behind_us - before_us) if moving else 0)
        if feed is None or feed.epoch is None:
            pace.watermarks_us[key] = news.watermark_us
        elif feed.epoch.layout is self._layout:
            feed.hear(news)
