"""Follows files with no threads and no waiting, keeping the engine's side of the contract."""

import gzip
import json
import os
import shutil

import numpy as np
import pyarrow as pa

from streamgpu.connectors import FileSpout
from streamgpu.devices.cpu import HOST

SCHEMA = pa.schema({"n": pa.int64()})


class Follower:
    """`seen` and `rejected` are as an exactly-once sink would have them."""

    def __init__(self, path, clock, schema=SCHEMA, max_bytes=1 << 20, **options):
        self._make = lambda: FileSpout(path, schema=schema, follow=True, **options)
        self._clock, self._max_bytes = clock, max_bytes
        self._saved = "{}", 0, 0
        self.seen, self.origins, self.rejected, self.open = [], [], [], {}
        self.start()

    def start(self):
        """From the last checkpoint."""
        self.spout = self._make()
        self._decoder = self.spout.make_decoder(self.spout.schema)
        state, good, bad = self._saved
        del self.seen[good:], self.origins[good:], self.rejected[bad:]
        saved = self.spout.restore_positions({name: tuple(each) for name, each in json.loads(state).items()})
        names = [*self.spout.partitions(), *(name for name, (_, done) in saved.items() if not done)]
        self.finished = {name: at for name, (at, _) in saved.items() if name not in names}
        self.open = {name: self.spout.open(name, saved.get(name, [None])[0]) for name in dict.fromkeys(names)}
        return self

    def checkpoint(self):
        live = {name: (partition.position(), False) for name, partition in self.open.items()}
        state = {name: (at, True) for name, at in self.finished.items()} | live
        self._saved = json.dumps(state), len(self.seen), len(self.rejected)

    def crash(self):
        while self.open:
            self.open.popitem()[1].close()

    def suspend(self):
        self.checkpoint()
        self.crash()

    def discover(self):
        listed = self.spout.partitions()
        self.finished = {name: at for name, at in self.finished.items() if name in listed}
        for name in listed:
            if name not in self.open and name not in self.finished:
                self.open[name] = self.spout.open(name, self.spout.first_position(name))

    def poll(self):
        """Each partition once, the last first. Return whether there were records."""
        chunks = []
        for name, partition in reversed(list(self.open.items())):
            if not partition.finished() and (chunk := partition.poll(self._max_bytes)) is not None:
                chunks.append(chunk)
                self._decode(chunk)
            elif partition.finished():
                self.finished[name] = partition.position()
                self.open.pop(name).close()
        return bool(chunks)

    def run(self, seconds=4):
        for _ in range(seconds):
            while self.poll():
                pass
            self._clock.now += 1.01
            self.discover()
        while self.poll():
            pass
        return self.seen

    def _decode(self, chunk):
        one = self._decoder.decode(chunk, HOST)
        keep = one.batch.keep
        kept = np.ones(one.batch.rows) if keep is None else HOST.download_array(keep, np.uint8)[: one.batch.rows]
        rows = one.batch.to_arrow(HOST).to_pylist()
        self.seen += [next(iter(row.values())) if len(row) == 1 else tuple(row.values()) for row in rows]
        self.origins += map(os.path.basename, one.origins(np.flatnonzero(kept), 0).to_pylist())
        if len(one.bad_rows):
            self.rejected += one.payloads(one.bad_rows).to_pylist()


class Log:
    """Writes the numbers from 0, and rotates as logrotate does."""

    def __init__(self, path):
        self.path, self.count = path, 0
        self._header = "n\n" if path.suffix == ".csv" else ""
        path.write_text(self._header)

    @property
    def written(self):
        return list(range(self.count))

    def write(self, rows=3, path=None):
        numbers = range(self.count, self.count + rows)
        append(path or self.path, "".join(f"{n}\n" if self._header else f'{{"n":{n}}}\n' for n in numbers))
        self.count += rows

    def rotated(self, number):
        return self.path.with_name(f"{self.path.name}.{number}")

    def rotate(self, how):
        """`how` is "rename" or "copy", and may go on " and gzip"."""
        names = [path.name.removeprefix(self.path.name) for path in self.path.parent.glob(self.path.name + ".*")]
        for name in sorted(names, key=lambda name: -int(name.split(".")[1])):
            number = int(name.split(".")[1])
            self.rotated(name[1:]).rename(self.rotated(name[1:].replace(str(number), str(number + 1))))
        if how.startswith("rename"):
            self.path.rename(self.rotated(1))
            self.path.write_text(self._header)
        else:
            shutil.copyfile(self.path, self.rotated(1))
            os.truncate(self.path, 0)
            append(self.path, self._header)
        if how.endswith("gzip"):
            self.rotated("1.gz").write_bytes(gzip.compress(self.rotated(1).read_bytes()))
            shutil.copystat(self.rotated(1), self.rotated("1.gz"))
            self.rotated(1).unlink()


def append(path, text):
    with open(path, "ab") as file:
        file.write(text.encode() if isinstance(text, str) else text)
