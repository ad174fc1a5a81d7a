"""The GPU check: its verdicts, its use of NVIDIA's tools, and a rehearsal on the stand-in driver of a bare host."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_check import device_tests, findings, tools
from benchmarks.gpu_check.verdict import Phase, limit_seconds, run_phases
from streamgpu.devices.emulated import stand_in
from streamgpu.kernels import cache
from tests.benchmarks import bare_host
from tests.harness import wait_until

ROOT = Path(__file__).resolve().parents[2]
PASSES = "findings.passed('something')"
RUN_TESTS = "from benchmarks.gpu_check.device_tests import run; run"
PHASES = ["machine", "compile", "tests", "speed", "sanitizer", "profile", "sharing"]


def phase(name, code, seconds=100):
    return Phase(name, seconds, [sys.executable, "-c", f"from benchmarks.gpu_check import findings\n{code}"])


def verdict_of(out, *phases, budget=600):
    passed = run_phases(phases, out, budget, whole=True, folder=ROOT, environment=os.environ)
    verdict = json.loads((out / "verdict.json").read_text())
    assert verdict["verdict"] == ("passed" if passed else "failed")
    return verdict


def results(verdict):
    return [each["result"] for each in verdict["phases"].values()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("with findings.checking('sums'): 1 / 0\n" + PASSES, "sums failed: ZeroDivisionError"),
        (PASSES + "\nraise SystemExit('no driver')", "ended with status 1: no driver"),
        (PASSES + "\nimport os; os.kill(os.getpid(), 9)", "ended with status -9"),
        (PASSES + "\nfindings.skipped('ncu', 'it is not installed')", "ncu was skipped: it is not installed"),
        ("findings.skipped('ncu', 'no GPU', expected=True)", "it checked nothing"),
    ],
    ids=["a failed check", "an error", "a crash", "a skip", "no check"],
)
def test_a_phase_that_goes_wrong_fails_the_verdict_and_the_next_still_runs(tmp_path, code, problem):
    verdict = verdict_of(tmp_path, phase("first", code), phase("second", PASSES))
    assert (verdict["verdict"], results(verdict)) == ("failed", ["failed", "passed"])
    assert [problem in each for each in verdict["phases"]["first"]["problems"]] == [True]


def test_the_verdict_is_written_as_each_phase_ends(tmp_path):
    copy = f"import shutil; shutil.copy({str(tmp_path / 'verdict.json')!r}, {str(tmp_path / 'then.json')!r})\n{PASSES}"
    assert verdict_of(tmp_path, phase("first", PASSES), phase("second", copy))["verdict"] == "passed"
    then = json.loads((tmp_path / "then.json").read_text())
    assert (then["verdict"], results(then)) == ("unfinished", ["passed", "not run"])


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.slow
def test_an_overrun_fails_the_verdict_and_ends_all_that_the_phase_started(tmp_path):
    """It ignores SIGTERM, as its child does. The second phase is promised all but five seconds of the budget."""
    line = json.dumps(["facts", {"so far": 1}])
    script = f"trap '' TERM; echo '{line}' >> ${findings.VARIABLE}; sleep 1000 & echo $! > {tmp_path}/pid; wait"
    verdict = verdict_of(tmp_path, Phase("stuck", 5, ["sh", "-c", script]), phase("next", PASSES, 600), budget=605)
    assert (verdict["verdict"], results(verdict)) == ("failed", ["overran", "passed"])
    assert verdict["phases"]["stuck"]["facts"] == {"so far": 1}
    wait_until(lambda: not is_running((tmp_path / "pid").read_text().strip()))


def test_a_phase_gets_the_time_that_later_ones_are_not_promised():
    phases = [Phase("a", 20, []), Phase("b", 60, []), Phase("c", 20, [])]
    assert [limit_seconds(phases, left) for left in (130, 100, 50, -1)] == [50, 20, 10, 0]
    assert limit_seconds(phases[2:], 75) == 75


@pytest.mark.slow
@pytest.mark.parametrize(
    ("emulated", "device", "real"),
    [([], "no device", False), ([False], "A100", True), ([False, True], "an EMULATED device, which is no GPU", False)],
)
def test_the_verdict_names_a_gpu_only_if_every_phase_had_a_real_one(tmp_path, emulated, device, real):
    codes = [PASSES, *(f"findings.facts(device='A100', emulated={each}); {PASSES}" for each in emulated)]
    verdict = verdict_of(tmp_path, *(phase(f"p{at}", code) for at, code in enumerate(codes)))
    assert (verdict["device"], verdict["real_gpu"]) == (device, real)


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_a_device_test_that_skips_or_fails_or_cannot_be_imported_fails_the_verdict(tmp_path, processes):
    files = {
        "pytest.ini": "[pytest]\nmarkers = device",
        "test_body.py": "import pytest\npytestmark = pytest.mark.device\n"
        "def test_fine(): pass\n"
        "def test_wrong(): assert 1 == 2\n"
        "def test_oracle(): pytest.importorskip('absent_oracle')\n"
        "def test_cupy(): pytest.skip('CuPy needs a real GPU')\n",
        "test_skipped.py": "import pytest\npytest.importorskip('absent_peer')",
        "test_broken.py": "import absent_module",
    }
    (tests := tmp_path / "tests").mkdir()
    for name, text in files.items():
        (tmp_path / name if name.endswith(".ini") else tests / name).write_text(text)
    code = f"{RUN_TESTS}([{str(tests)!r}], processes={processes}, emulated=False)"
    result = verdict_of(tmp_path / "out", phase("tests", code))["phases"]["tests"]
    assert (result["result"], result["checks_passed"]) == ("failed", 1)
    assert sorted(problem.partition(": ")[0] for problem in result["problems"]) == [
        "tests/test_body.py::test_cupy was skipped",
        "tests/test_body.py::test_oracle was skipped",
        "tests/test_body.py::test_wrong failed",
        "tests/test_broken.py failed",
        "tests/test_skipped.py was skipped",
    ]


def tool(folder, report, status=0):
    """A program that takes the place of one of NVIDIA's: it writes its report to the --log-file."""
    path = folder / "tool"
    log = "sys.argv[sys.argv.index('--log-file') + 1]"
    path.write_text(f"#!{sys.executable}\nimport sys\nopen({log}, 'w').write({report!r})\nsys.exit({status})")
    path.chmod(0o755)
    return str(path)


def test_the_sanitizer_must_say_that_it_found_nothing(tmp_path):
    clean = "========= ERROR SUMMARY: 0 errors\n"
    tools.sanitize(tool(tmp_path, clean + "========= RACECHECK SUMMARY: 0 hazards displayed\n"), ["job"])
    with pytest.raises(RuntimeError, match="racecheck gave no clean summary"):
        tools.sanitize(tool(tmp_path, clean + "========= RACECHECK SUMMARY: 1 hazard displayed\n"), ["job"])
    with pytest.raises(RuntimeError, match="status 1: Invalid __global__ read"):
        tools.sanitize(tool(tmp_path, "========= Invalid __global__ read of size 8\n", 1), ["job"])
    with pytest.raises(RuntimeError, match="no clean summary: its report is empty"):
        tools.sanitize(tool(tmp_path, ""), ["job"])


def test_the_profilers_counters_are_added_up_by_kernel(tmp_path):
    rows = [
        ("ID", "Kernel Name", "Metric Name", "Metric Unit", "Metric Value"),
        ("0", "decode_json", "gpu__time_duration.sum", "ns", "1,200"),
        ("0", "decode_json", "dram__bytes.sum", "byte", "n/a"),
        ("1", "decode_json", "gpu__time_duration.sum", "ns", "300"),
        ("1", "decode_json", "lts__t_sectors.sum", "sector", "64"),
    ]
    report = "==PROF== Connected\n" + "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in rows)
    found = tools.profile(tool(tmp_path, report), ["job"])
    assert found == {"decode_json": {"nanoseconds": 1500, "launches": 2, "L2 sectors": 64}}
    with pytest.raises(RuntimeError, match=r"measured no kernel: .*No kernels were profiled"):
        tools.profile(tool(tmp_path, "==WARNING== No kernels were profiled.\n"), ["job"])


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    pytest.importorskip("numba_cuda")
    python = bare_host.python(tmp_path_factory.mktemp("bare"))
    names = ["duckdb", "polars", "fastavro", "aiokafka", "ray", "streamgpu"]
    found = f"import importlib.util; print([name for name in {names} if importlib.util.find_spec(name)])"
    assert subprocess.check_output([python, "-I", "-c", found], text=True) == "[]\n"
    return python


def host_environment(folder, **machine):
    """The kernel cache is that of the other tests, so that these compile little."""
    return os.environ | stand_in.environment(folder / "driver", **machine) | {"STREAMGPU_CACHE": str(cache.folder())}


def check(python, folder, *arguments, **machine):
    command = [python, "-m", "benchmarks.gpu_check", "--out", folder / "out", *arguments]
    return subprocess.Popen(command, cwd=ROOT, env=host_environment(folder, **machine))


@pytest.mark.slow
@pytest.mark.xdist_group("gpu check")
def test_every_phase_passes_on_the_stand_in_and_the_verdict_says_that_it_is_no_gpu(bare_python, tmp_path):
    chosen = "test_known_answer or test_a_table_with_each_key_once or test_cupy_shares"
    status = check(bare_python, tmp_path, "--scale", "0.0001", "--tests", chosen, "--budget", "3000").wait()
    verdict = json.loads((tmp_path / "out" / "verdict.json").read_text())
    phases = verdict["phases"]
    assert {name: each["problems"] for name, each in phases.items()} == {name: [] for name in PHASES}
    assert (status, verdict["verdict"], verdict["real_gpu"], verdict["whole"]) == (0, "passed", False, False)
    assert "EMULATED" in verdict["device"]
    assert phases["tests"]["checks_passed"] == 3
    figures = phases["speed"]["figures"] + phases["sharing"]["figures"]
    assert len(figures) > 12 and all("EMULATED" in figure["work"] for figure in figures)
    assert sorted(os.listdir(tmp_path / "out")) == sorted(["verdict.json", *(f"{name}.log" for name in PHASES)])


@pytest.mark.slow
@pytest.mark.xdist_group("gpu check")
@pytest.mark.parametrize(
    ("machine", "problem"),
    [
        ({"sm": 70}, "opening the GPU failed"),
        ({"cuGraphInstantiateWithFlags": 801}, "a graph failed"),
        ({"green_events": 0}, "a green context failed"),
        ({"nvml": 0}, "NVML failed"),
    ],
    ids=["an old card", "no graphs", "no green contexts", "no NVML"],
)
def test_a_fault_of_the_machine_is_named(bare_python, tmp_path, machine, problem):
    assert check(bare_python, tmp_path, "machine", **machine).wait() == 1
    phases = json.loads((tmp_path / "out" / "verdict.json").read_text())["phases"]
    assert [(name, each["problems"][0].partition(":")[0]) for name, each in phases.items()] == [("machine", problem)]


@pytest.mark.slow
@pytest.mark.xdist_group("gpu check")
def test_a_check_that_is_stopped_leaves_a_failed_verdict(bare_python, tmp_path):
    process, log = check(bare_python, tmp_path, "tests", "speed"), tmp_path / "out" / "tests.log"
    try:
        wait_until(lambda: log.exists() and log.stat().st_size)
    finally:
        process.send_signal(signal.SIGTERM)
    assert process.wait() == 1
    verdict = json.loads((tmp_path / "out" / "verdict.json").read_text())
    assert (verdict["verdict"], results(verdict)) == ("failed", ["interrupted", "not run"])


@pytest.mark.slow
@pytest.mark.xdist_group("gpu check")
@pytest.mark.timeout(1800)
def test_no_device_test_needs_a_package_that_a_bare_host_lacks(bare_python, tmp_path, request, monkeypatch):
    """One case of each runs on the CPU device, which imports what a GPU would and is far quicker than the emulator."""
    monkeypatch.chdir(ROOT)
    files, found = device_tests.files(), tmp_path / "findings"
    marked = (item for item in request.session.items if item.get_closest_marker("device"))
    assert {item.location[0] for item in marked if not item.get_closest_marker("kafka")} <= set(files)

    arguments = ["-p", bare_host.__name__, *files]
    code = f"{RUN_TESTS}({arguments}, processes=1, emulated=True, device='cpu')"
    environment = os.environ | {findings.VARIABLE: str(found), "CI": "", "PYTHONPATH": str(ROOT)}
    subprocess.run([bare_python, "-c", code], env=environment, check=True)
    outcome = findings.read(found)
    assert outcome.failed == []
    # The other skips are of tests that the CPU has nothing to show for.
    assert [
        skip for skip in outcome.unexpected_skips if "import" in skip["reason"] or "install" in skip["reason"]
    ] == []
    assert outcome.passed > 200
