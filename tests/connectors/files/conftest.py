import time
from types import SimpleNamespace

import pytest

from tests.connectors.files.follower import Follower


@pytest.fixture
def follow(monkeypatch):
    clock, made, wall = SimpleNamespace(now=0.0), [], time.time
    for module in ("tail", "tracked_file", "watcher"):
        fake = SimpleNamespace(monotonic=lambda: clock.now, time=lambda: wall() + clock.now)
        monkeypatch.setattr(f"streamgpu.connectors.files.follow.{module}.time", fake)
    yield lambda path, **options: made.append(Follower(path, clock, **options)) or made[-1]
    for follower in made:
        follower.crash()
