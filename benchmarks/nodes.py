"""Real Ray nodes on this machine, for benchmarks and tests, in a network namespace with only loopback where allowed.

They are kept by a process of their own, which ends them all when its input ends.
"""

import contextlib
import ctypes
import functools
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from streamgpu.cluster.environment import LOOPBACK, for_joining_ray, for_starting_ray

_ISOLATE = ["unshare", "--net", "--mount", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_ISOLATED = "STREAMGPU_BENCHMARK_ISOLATED"
_SET_CHILD_SUBREAPER = 36
_NEW_MOUNTS = 0x20000


@functools.cache
def isolation() -> list[str]:
    """Return what to put before a command to give it a namespace of its own, or nothing if that is not allowed."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return []
    return [] if subprocess.run([*_ISOLATE, "true"], capture_output=True).returncode else _ISOLATE


def isolate_this_command() -> None:
    """Start it again from the top in a namespace of its own, if that is allowed and it has none."""
    if isolation() and _ISOLATED not in os.environ:
        command = [*isolation(), sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, os.environ | {_ISOLATED: "1"})


class Nodes:
    def __init__(self, *, isolated: bool = True) -> None:
        """The first node to be added is the head. Unless `isolated`, they share this process's namespace."""
        prefix = isolation() if isolated else []
        self._folder = Path(tempfile.mkdtemp(prefix="sg-", dir="/tmp"))
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.unshared = self._folder / "unshared"
        """Where they are isolated, each node has its own folder of this name."""
        self.unshared.mkdir()
        self._keeper = subprocess.Popen(
            [*prefix, sys.executable, "-P", __file__, *([self.unshared] if prefix else [])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=self._folder,
            env=for_starting_ray(self._folder) | token,
            start_new_session=True,
        )
        self.environment = for_joining_ray() | LOOPBACK | token
        """For a client."""
        self.entrance = ["nsenter", f"--net=/proc/{self._keeper.pid}/ns/net"] if prefix else []
        """What to put before a client's command."""

    def add(self, name: str, *, cpus: int = 1, gpus: int = 0, **labels: str) -> None:
        self.address: str = self._ask("add", name, cpus, gpus, labels)
        self.environment["STREAMGPU_CLUSTER"] = self.address

    def kill(self, name: str) -> None:
        self._ask("signal", name, "kill")

    def freeze(self, name: str) -> None:
        self._ask("signal", name, "suspend")

    def thaw(self, name: str) -> None:
        self._ask("signal", name, "resume")

    def close(self) -> None:
        self._keeper.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _ask(self, *request: object) -> Any:
        print(json.dumps(request), file=self._keeper.stdin, flush=True)
        return json.loads(self._keeper.stdout.readline())


@contextlib.contextmanager
def two_nodes() -> Iterator[str]:
    """Give the address of a cluster that this process can join, with one CPU on each node."""
    with contextlib.closing(Nodes(isolated=False)) as nodes:
        for name in "ab":
            nodes.add(name)
        os.environ.update({name: value for name, value in nodes.environment.items() if name != "STREAMGPU_CLUSTER"})
        yield nodes.address


def _keep() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    from ray.cluster_utils import Cluster

    from streamgpu.cluster.launcher import kill_descendants

    psutil = sys.modules["psutil"]
    cluster, nodes = Cluster(), {}

    def add(name: str, cpus: int, gpus: int, labels: dict[str, str]) -> str:
        for unshared in sys.argv[1:]:
            if ctypes.CDLL(None).unshare(_NEW_MOUNTS):
                raise OSError("a node could not be given its own mounts")
            subprocess.run(["mount", "-t", "tmpfs", "tmpfs", unshared], check=True)
        options = {"node_name": name, "labels": labels, "include_dashboard": False, "include_log_monitor": False}
        nodes[name] = cluster.add_node(num_cpus=cpus, num_gpus=gpus, no_monitor=True, **options)
        return cluster.address

    def signal(name: str, how: str) -> None:
        raylet = psutil.Process(nodes[name].all_processes["raylet"][0].process.pid)
        for process in [raylet, *raylet.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, how)()

    try:
        for line in sys.stdin:
            verb, *arguments = json.loads(line)
            print(json.dumps({"add": add, "signal": signal}[verb](*arguments)), file=replies)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        kill_descendants()
        os._exit(0)


if __name__ == "__main__":
    _keep()
