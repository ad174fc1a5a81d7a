"""Dashboards of jobs on a real Ray. They run as a script, inside the nodes' network namespace."""

import contextlib
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from benchmarks.nodes import Nodes
from tests.web.support import call, eventually, running

pytestmark = [pytest.mark.slow, pytest.mark.ray, pytest.mark.xdist_group("ray")]
JOB = """
    import os, time
    import pyarrow as pa
    import streamgpu as sg
    from streamgpu.connectors import FileSink, FileSpout

    class Work(sg.Bolt):
        movable = True

        def open(self, ctx):
            self.hold = os.path.abspath("hold")
            self.seen = ctx.state.keyed("seen", pa.schema({"twice": pa.int64()}))

        def process(self, batch, out):
            while os.path.exists(self.hold):
                time.sleep(0.05)
            self.seen.put(batch, {"twice": batch["n"].to_numpy() * 2})
            out.emit(batch)

    def build(name):
        topology = sg.Topology(name)
        rows = topology.spout("in", FileSpout("rows.jsonl", schema=pa.schema({"n": pa.int64()}), follow=True))
        topology.bolt("work", Work(), rows.fields_grouping("n")).sink("out", FileSink(name, format="json"))
        return topology
"""
SCRIPT = """
    SET 'execution.checkpointing.dir' = '${state}';
    CREATE FUNCTION twice AS 'rules.double' LANGUAGE PYTHON;
    CREATE TABLE given (n BIGINT) WITH ('connector' = 'filesystem', 'path' = 'rows.jsonl', 'format' = 'json');
    CREATE TABLE doubled WITH ('connector' = 'filesystem', 'path' = 'doubled', 'format' = 'json')
    AS SELECT twice(n) AS n FROM given
"""
RULES = "import streamgpu as sg\n@sg.udf\ndef double(n: int) -> int:\n    return 2 * n\n"


def test_attached_and_submitted_jobs_are_shown_judged_and_steered(tmp_path):
    pytest.importorskip("ray")
    (tmp_path / "job.py").write_text(textwrap.dedent(JOB))
    (tmp_path / "script.sql").write_text(SCRIPT)
    (tmp_path / "rules.py").write_text(RULES)
    (tmp_path / "rows.jsonl").write_text('{"n": 7}\n')
    with contextlib.closing(Nodes()) as nodes:
        nodes.add("head", cpus=2)
        environment = nodes.environment | {"PYTHONPATH": str(Path(__file__).parents[2])}
        script = [*nodes.entrance, sys.executable, "-m", "tests.web.test_cluster", nodes.address]
        done = subprocess.run(script, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def steer(base, name, rows):
    job = f"/api/jobs/{name}"
    facts = eventually(base, job, lambda status, facts: status == 200 and facts["rows_written"] == rows)
    assert facts["stages"]["work"]["tasks"][0]["node"] == "head"
    assert ["7"] in call(base, f"{job}/samples")[1]["results"]["out"]["rows"]
    assert f'streamgpu_rows_read_total{{spout="in",topology="{name}"}} {rows}.0' in call(base, "/metrics")[1]
    assert call(base, f"{job}/rebalance", {"parallelism": {"work": 0}})[0] == 400
    assert call(base, f"{job}/rebalance", {"parallelism": {"work": 2}})[1]["stages"]["work"]["parallelism"] == 2
    assert call(base, f"{job}/pause", {})[1]["state"] == "paused"
    assert call(base, f"{job}/state/work?key=7&key=8")[1]["rows"] == [{"n": 7, "twice": 14}]
    assert [call(base, f"{job}/state/{path}")[0] for path in ("work", "work.other", "work?key=a")] == [200, 404, 400]
    assert call(base, f"{job}/resume", {})[1]["state"] == "running"
    Path("hold").touch()
    with open("rows.jsonl", "a") as file:
        file.write('{"n": 7}\n')
    eventually(base, "/healthz", lambda status, body: status == 503 and body["problems"][0]["stage"] == "work")
    Path("hold").unlink()
    eventually(base, "/readyz", lambda status, _: status == 200)
    assert call(base, f"{job}/stop", {})[0] == 202


def main(address):
    from streamgpu.cli.loading import load_topology
    from tests.cli.test_conventions import address as dashboard_of

    command = [sys.executable, "-m", "streamgpu"]
    watching = [*command, "ui", "--ui-port", "0", "--stall-after", "1s"]
    with subprocess.Popen(watching, stderr=subprocess.PIPE, text=True) as ui:
        try:
            url = dashboard_of(ui)[0]
            assert call(url, "/api/jobs")[1] == {"jobs": []}
            with running(load_topology(Path("job.py"), ["name=attached"]), cluster=address, stall_after="1s") as job:
                steer(job, "attached", 1)
                assert job.wait().rows_written == 2
            subprocess.run([*command, "submit", "job.py", "--param", "name=submitted", "--device", "cpu"], check=True)
            steer(url, "submitted", 2)
            states = {"attached": "finished", "submitted": "finished"}
            eventually(url, "/healthz", lambda status, body: (status, body["states"]) == (200, states))
            assert call(url, "/page?job=submitted")[1]["job"]["rows_written"] == 3
            assert call(url, "/metrics")[0] == 200
            state = Path("state").absolute()
            subprocess.run([*command, "submit", "script.sql", f"--param=state={state}", "--device=cpu"], check=True)
            eventually(url, "/healthz", lambda _, body: body["states"].get("script") == "finished")
            assert "".join(file.read_text() for file in Path("doubled").glob("*.jsonl")) == '{"n":14}\n' * 3
            assert any(state.iterdir())
        finally:
            ui.send_signal(signal.SIGTERM)
    assert ui.returncode == 0


if __name__ == "__main__":
    main(sys.argv[1])
