"""The process by which a client reaches Ray: `python -m streamgpu.cluster.launcher FD REQUEST`.

The user's own process never joins Ray, which would take over its signals and its process group, clash with a Ray of
the user's, and retry for longer than anyone would wait. This one writes lines of JSON to FD: that it has joined, and
then a ticket for the master, once for each line of its input. At the end of its input it ends all that it started.
"""

import contextlib
import ctypes
import importlib
import json
import logging
import os
import select
import shutil
import signal
import sys
import threading
import time
from typing import Any, NoReturn

NAMESPACE, MASTER = "streamgpu", "master"
_HEAD = "node:__internal_head__"
_SET_CHILD_SUBREAPER = 36
_OBJECT_STORE_BYTES = 1 << 30
"""Only shipments pass through it, and its memory is taken as it is used."""
_WATCH_SECONDS = 0.5
_LAST_OUTPUT_SECONDS = 0.25
_KILL_SECONDS = 10.0


def main() -> None:
    replies, request = os.fdopen(int(sys.argv[1]), "w", buffering=1), json.loads(sys.argv[2])
    asked = threading.Semaphore(0)
    threading.Thread(target=_watch_client, args=(request, asked), daemon=True).start()
    try:
        _join(request)
        print(json.dumps({"joined": True}), file=replies)
        while asked.acquire():
            print(json.dumps({"ticket": _ticket(request)}), file=replies)
    except BaseException as error:
        text = str(getattr(error, "cause", None) or error)
        print(json.dumps({"error": type(error).__name__, "text": text}), file=replies)
        _leave(request)


def _join(request: dict[str, Any]) -> None:
    import ray

    common = {"namespace": NAMESPACE, "logging_level": logging.ERROR}
    if request["folder"] is None:
        ray.init(request["address"], log_to_driver=False, **common)
        return
    if sys.platform == "linux":  # Orphans then come to this process, where they can be found.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    ray.init(
        "local",
        num_cpus=request["cpus"],
        num_gpus=request["gpus"],
        labels=request["labels"],
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        _node_name="local",
        **common,
    )
    os.dup2(1, 2)  # From here on it is the bolts that print.
    signal.signal(signal.SIGTERM, lambda *_: _leave(request))


def _ticket(request: dict[str, Any]) -> dict[str, Any] | None:
    """Return None if there is no master, and none is wanted."""
    import ray

    replaced = False
    while True:
        try:
            master = _make_master() if request["versions"] else ray.get_actor(MASTER)
        except ValueError:
            if request["versions"]:
                raise
            return None
        try:
            ticket: dict[str, Any] = ray.get(master.ticket.remote())
        except ray.exceptions.ActorUnavailableError:  # Ray is restarting it.
            time.sleep(_WATCH_SECONDS)
            continue
        if replaced or not request["versions"] or ticket["versions"] == request["versions"] or not ticket["idle"]:
            return ticket
        ray.kill(master)  # It may be from before an upgrade.
        replaced = True
        with contextlib.suppress(ValueError):
            while ray.get_actor(MASTER)._actor_id == master._actor_id:
                time.sleep(_WATCH_SECONDS)


def _make_master() -> Any:
    import ray

    from streamgpu.cluster.master import Master

    kind = ray.remote(num_cpus=0, resources={_HEAD: 0.001}, max_restarts=-1, max_task_retries=-1)(Master)
    return kind.options(name=MASTER, lifetime="detached", get_if_exists=True).remote()


def _watch_client(request: dict[str, Any], asked: threading.Semaphore) -> None:
    # A process that the client has forked may keep the pipe open, so the parent is watched as well.
    while os.getppid() == request["parent"]:
        if select.select([0], [], [], _WATCH_SECONDS)[0]:
            if not os.read(0, 1):
                break
            asked.release()
    _leave(request)


def _leave(request: dict[str, Any]) -> NoReturn:
    try:
        if request["folder"] is not None:
            time.sleep(_LAST_OUTPUT_SECONDS)
            kill_descendants()
            shutil.rmtree(request["folder"], ignore_errors=True)
    finally:
        os._exit(0)


def kill_descendants() -> None:
    importlib.import_module("ray")
    psutil = importlib.import_module("psutil")  # Ray brings its own.
    quiet = os.open(os.devnull, os.O_WRONLY)  # Ray would report each death.
    os.dup2(quiet, 1)
    os.dup2(quiet, 2)
    deadline = time.monotonic() + _KILL_SECONDS
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        time.sleep(0.01)


if __name__ == "__main__":
    main()
