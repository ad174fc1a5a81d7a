import logging
import math
import queue
import sys
import threading
import time

import pytest

import streamgpu as sg
from streamgpu.runtime.steppable import AGAIN, WHEN_WOKEN, Steppable
from streamgpu.runtime.worker.sharing import SharedProcess, Tenant, TenantConfig
from streamgpu.scheduler.dispatch import DEFAULT_SHARING, SHARING
from tests.harness import wait_until

PATIENCE = 60


class Member(Steppable):
    def __init__(self, life, name="member", own_thread=False, python=False):
        self.life, self.name, self.own_thread, self.python = life, name, own_thread, python

    def run(self):
        yield from self.life()


@pytest.fixture
def join():
    """Makes tenants of one worker that has a single core. Each has `.ends`, a queue of its members and their errors."""
    worker, tenants = SharedProcess(cores=1), []

    def join(name="job", threads=1, sharing=None, latency_us=50_000, **terms):
        ends = queue.Queue()
        tenant = Tenant(TenantConfig(name, latency_us, **terms), threads, sharing, lambda *end: ends.put(end), worker)
        tenant.ends = ends
        tenants.append(tenant)
        return tenant

    yield join
    for tenant in tenants:
        tenant.close()


def errors(tenant, count=1):
    return [tenant.ends.get(timeout=PATIENCE)[1] for _ in range(count)]


def steps(count, seconds=0.0):
    def life():
        for _ in range(count):
            time.sleep(seconds)
            yield AGAIN

    return life


@pytest.mark.parametrize("own_thread", [False, True])
def test_a_member_runs_when_it_is_woken_or_its_time_comes(join, own_thread):
    parked, news = threading.Event(), []

    def life():
        due = time.monotonic() + 0.02
        yield due
        assert time.monotonic() >= due
        while not news:
            parked.set()
            yield WHEN_WOKEN

    tenant, member = join(), Member(life, own_thread=own_thread)
    tenant.wake(member)
    tenant.add(member)
    assert parked.wait(PATIENCE)
    news.append(1)
    tenant.wake(member)
    assert errors(tenant) == [None]
    tenant.wake(member)
    assert member.busy_seconds > 0
    assert member.cpu_seconds > 0


def test_a_wake_during_a_step_is_not_lost(join):
    def life():
        tenant.wake(member)
        yield WHEN_WOKEN

    tenant, member = join(), Member(life)
    tenant.add(member)
    assert errors(tenant) == [None]


def test_members_can_be_added_after_all_others_have_ended(join):
    tenant = join(threads=2)
    for _ in range(50):
        tenant.add(Member(steps(2)))
        assert errors(tenant) == [None]


def test_cancelling_closes_members_and_never_starts_later_ones(join):
    seen = queue.Queue()

    def life():
        try:
            seen.put("opened")
            yield WHEN_WOKEN
        finally:
            seen.put("closed")

    tenant = join()
    tenant.add(Member(life))
    assert seen.get(timeout=PATIENCE) == "opened"
    tenant.cancel()
    tenant.add(Member(life))
    tenant.add(Member(life, own_thread=True))
    assert errors(tenant, 3) == [None] * 3
    assert list(seen.queue) == ["closed"]


def test_threads_are_each_tenants_own_cap(join):
    most, inside = {}, {"one": set(), "three": set()}
    together = threading.Barrier(3)

    def life(name):
        if name == "three":
            together.wait(PATIENCE)
        for _ in range(20):
            inside[name].add(threading.get_ident())
            most[name] = max(most.get(name, 0), len(inside[name]))
            time.sleep(0.0005)
            inside[name].remove(threading.get_ident())
            yield AGAIN

    tenants = {"one": join("one", 1), "three": join("three", 3)}
    for name, tenant in tenants.items():
        for _ in range(6):
            tenant.add(Member(lambda name=name: life(name)))
    assert [errors(tenant, 6) for tenant in tenants.values()] == [[None] * 6] * 2
    assert most["one"] == 1
    assert most["three"] <= 3


@pytest.mark.slow
@pytest.mark.parametrize("sharing", SHARING)
def test_every_tenant_progresses_under_a_flood_of_urgent_ones(join, sharing):
    floods = [join(f"flood-{number}", sharing=sharing, priority="realtime") for number in range(2)]
    for flood in floods:
        for name in "ab":
            flood.add(Member(steps(10**9, 0.001), name))
    meek = [join(priority, priority=priority, latency_us=10**9) for priority in ("normal", "batch")]
    for tenant in meek:
        tenant.add(Member(steps(3, 0.001)))
    assert [errors(tenant) for tenant in meek] == [[None]] * 2
    assert all(flood.ends.empty() and flood.metrics()["devices"]["cpu"]["steps"] for flood in floods)


def test_the_urgent_tenant_is_served_first(join):
    order, held, go = [], threading.Event(), threading.Event()

    def hold():
        held.set()
        go.wait(PATIENCE)
        yield from ()

    def note(name):
        order.append(name)
        yield from ()

    # Long targets, and a holder of the top priority, so that no step is overdue early.
    holder = join("holder", priority="realtime", latency_us=10**9)
    tenants = [join(name, priority=name, latency_us=10**9) for name in ("batch", "normal", "realtime")]
    holder.add(Member(hold))
    assert held.wait(PATIENCE)
    holder._shared["cpu"].running[next(iter(holder._queues))].overdue_at = math.inf
    for tenant in tenants:
        tenant.add(Member(lambda tenant=tenant: note(tenant.config.name)))
    go.set()
    assert [errors(tenant) for tenant in tenants] == [[None]] * 3
    assert order == ["realtime", "normal", "batch"]


def test_a_tenant_that_is_stuck_or_fails_leaves_the_others_running(join):
    stuck, release = threading.Event(), threading.Event()

    def hang():
        stuck.set()
        release.wait(PATIENCE)
        yield AGAIN
        raise ValueError("no")

    bad, good = join("bad"), join("good")
    bad.add(Member(hang))
    assert stuck.wait(PATIENCE)
    good.add(Member(steps(20)))
    assert errors(good) == [None]
    assert bad.ends.empty()
    release.set()
    assert isinstance(errors(bad)[0], ValueError)
    good.add(Member(steps(20)))
    assert errors(good) == [None]


def test_batches_are_cut_short_only_while_a_more_urgent_tenant_is_present(join):
    backfill = join("backfill", priority="batch", latency_us=10**7)
    assert backfill.batch_seconds() == math.inf
    alerts = join("alerts", priority="realtime")
    assert (backfill.batch_seconds(), alerts.batch_seconds()) == (pytest.approx(0.05 / 6), math.inf)
    assert backfill.metrics()["neighbours"] == ["alerts"]
    alerts.close()
    assert backfill.batch_seconds() == math.inf


def test_shares_over_the_whole_are_refused_with_the_numbers(join):
    first = join("first", share=0.7)
    join("second", share=0.3)
    with pytest.raises(sg.TopologyError, match='come to 140%: "first" 70%, "second" 30%, "third" 40%'):
        join("third", share=0.4)
    first.close()
    assert join("third", share=0.4).metrics()["neighbours"] == ["second"]


def test_a_process_has_one_policy_which_may_change_under_a_running_tenant(join):
    easy = join("easy")
    easy.add(Member(steps(10**9, 0.0002)))
    for sharing in SHARING:
        chooser = join("chooser", sharing=sharing)
        assert easy.metrics()["policy"] == sharing
        chooser.add(Member(steps(3)))
        assert errors(chooser) == [None]
        chooser.close()
    assert easy.metrics()["policy"] == DEFAULT_SHARING
    assert easy.ends.empty()
    join("first", sharing="fair")
    with pytest.raises(sg.TopologyError, match=r'"second" asks for sharing="fifo", but "first" .* with "fair"'):
        join("second", sharing="fifo")
    with pytest.raises(sg.TopologyError, match='Did you mean "fifo"'):
        join("third", sharing="fifi")


@pytest.mark.parametrize("urgent_first", [False, True])
def test_python_code_beside_a_real_time_tenant_is_reported_once(join, caplog, urgent_first):
    usual = sys.getswitchinterval()
    with caplog.at_level(logging.WARNING, "streamgpu"):
        alerts = join("alerts", priority="realtime") if urgent_first else None
        words = join("words")
        for _ in range(2):
            words.add(Member(steps(1), 'bolt "split"', own_thread=True, python=True))
        alerts = alerts or join("alerts", priority="realtime")
        join("another")
    (message,) = caplog.messages
    assert all(part in message for part in ('"alerts"', 'bolt "split" of "words"', "0.2 ms", "target of 50 ms"))
    assert sys.getswitchinterval() < usual
    alerts.close()
    assert sys.getswitchinterval() == pytest.approx(usual)


def test_a_python_bolt_waits_for_real_time_steps_but_not_for_ever(join):
    running, release = threading.Event(), threading.Event()

    def hold():
        running.set()
        release.wait(PATIENCE)
        yield from ()

    words, alerts = join("words"), join("alerts", priority="realtime")
    alerts.add(Member(hold))
    assert running.wait(PATIENCE)
    started = time.monotonic()
    words.add(Member(steps(3), own_thread=True, python=True))
    assert errors(words) == [None]
    assert time.monotonic() - started >= 4 * 0.025
    release.set()


def test_batches_stay_small_only_while_python_steps_are_long(join):
    words, _, sizes = join("words"), join("alerts", priority="realtime"), []
    usual = words.batch_bytes("cpu")

    def crunch():
        for _ in range(12):
            until = time.thread_time() + 0.003
            while time.thread_time() < until:
                pass
            yield AGAIN
        sizes.append(words.batch_bytes("cpu"))

    for _ in range(2):
        words.add(Member(crunch, own_thread=True, python=True))
        assert errors(words) == [None]
        wait_until(lambda: words.batch_bytes("cpu") == usual)
    assert max(sizes) <= 128 << 10 < usual
