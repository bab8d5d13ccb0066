"""Real libraries that go wrong in each way, in real children."""

import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

from measure import plan, timing
from ragtune import InputError, Workload
from ragtune.errors import RagtuneError
from ragtune.runtime.bundle import Bundle, digest_of, read_bundle, write_bundle
from ragtune.runtime.target import host_target, usable_cpus
from tuner.backends import get_backend
from tuner.trial import Failure, Measurement
from workers.devices import device_of
from workers.measuring import Built, Checked, Interrupted, Limits, Measurer, Task
from workers.measuring.messages import RunRequest

LINEAR = {"kind": "linear", "in_features": 4, "out_features": 3}
HANG = "for (;;) calls++"


def task_for(operator, threads=1):
    shapes = {"batch_size": 40, "lengths": [90, 130, 200]}
    return Task(Workload.parse({"operator": operator, "shapes": shapes}), host_target(), threads)


def default_of(task):
    return get_backend("cpu").space(task.workload.operator, task.target, task.threads).default


TASK = task_for(LINEAR)


@pytest.fixture(scope="module")
def measurer():
    with Measurer(Limits(call_seconds=3, memory_bytes=1 << 30)) as measurer:
        yield measurer


@pytest.fixture(scope="module")
def control(measurer):
    return measurer.build(TASK, default_of(TASK)).bundle


@pytest.fixture(scope="module")
def bundle_with(control, tmp_path_factory):
    def build(fault="", when="1"):
        path = tmp_path_factory.mktemp("library") / "kernel.so"
        source = Path(__file__).with_name("faulty_linear.c")
        subprocess.run(["cc", "-shared", "-fPIC", f"-DFAULT={fault}", f"-DWHEN={when}", source, "-o", path], check=True)
        binary, manifest = path.read_bytes(), read_bundle(control).manifest
        library = manifest.libraries[0].model_copy(update={"digest": digest_of(binary), "packs": (), "reads": ()})
        return write_bundle(Bundle(manifest.model_copy(update={"libraries": (library,)}), {library.digest: binary}))

    return build


def test_a_baseline_that_crashes_gives_a_reason_and_no_error(measurer, bundle_with):
    crashing, timed = bundle_with("*(volatile int *)0 = 0"), Measurement(1e-4, by_batch_size={40: 1e-4})
    assert "SIGSEGV" in measurer.padding(TASK, crashing, timed).reason
    assert "SIGSEGV" in measurer.peer(TASK, crashing, "onnxruntime").reason


def test_a_right_candidate_is_timed_beside_the_control(measurer, control, bundle_with):
    assert measurer.measure(TASK, control).relative == 1
    outcome = measurer.measure(TASK, bundle_with("usleep(50000)"), control)
    assert outcome.seconds > 0.003
    assert outcome.relative > 2
    assert 0 < outcome.error < 1e-6
    assert outcome.phases.keys() >= {"load", "check", "time"}


@pytest.mark.parametrize(
    ("fault", "when", "status", "detail"),
    [
        (HANG, "1", "timeout", "still running on lengths [0, 1, 0, 1]"),
        ("*(volatile int *)0 = 1", "1", "crash", "SIGSEGV"),
        ("__builtin_trap()", "1", "crash", "died of SIG"),
        ('write(2, "goodbye", 7); exit(0)', "1", "crash", "status 0 while running on lengths [0, 1, 0, 1]: goodbye"),
        ("", "0", "wrong_result", "6 outputs unwritten"),
        ("", "(rows < 3000 || i != 4321)", "wrong_result", "1 outputs unwritten, the first at [1440, 1]"),
        ("if (rows > 3000) out[4321] += 0.01", "1", "wrong_result", "out[1440, 1] is"),
        ("if (rows > 3000) out[4321] = NAN", "1", "wrong_result", "out[1440, 1] is not finite"),
        ("if (rows > 3000) out[4321] = -INFINITY", "1", "wrong_result", "out[1440, 1] is -inf"),
        ("if (segments == 2 && offsets[1] == rows) out[0] = 0", "1", "wrong_result", "lengths [5, 0]"),
        ("if (segments == 3) out[0] += 0 * x[20]", "1", "wrong_result", "with a NaN in row 5, out[0, 0] is nan"),
        ("if (x[0] > 9e3) out[0] = 0", "1", "wrong_result", "with a large mean in x, out[0, 0] is 0"),
        ("out[rows * 3] = 0", "1", "wrong_result", "outside its output"),
        ("out[-1] = 0", "1", "wrong_result", "outside its output"),
        ("out[0] += 0 * x[rows * 4]", "1", "wrong_result", "on lengths [0, 1, 0, 1]"),
        ("float first = x[0]; x[0] = x[2]; x[2] = first", "1", "wrong_result", "wrote to its input x"),
    ],
)
def test_a_faulty_candidate_is_one_failed_trial(measurer, control, bundle_with, fault, when, status, detail):
    outcome = measurer.measure(TASK, bundle_with(fault, when), control)
    assert isinstance(outcome, Failure)
    assert outcome.status == status
    assert detail in outcome.detail
    assert isinstance(measurer.measure(TASK, control), Measurement)


def test_a_candidate_that_eats_memory_is_killed(bundle_with):
    greedy = bundle_with("for (int n = 0; n < 400; n++) memset(malloc(1 << 20), 1, 1 << 20); pause()")
    with Measurer(Limits(call_seconds=120, memory_bytes=300 << 20)) as measurer:
        outcome = measurer.check(TASK, greedy)
    assert outcome.status == "crash"
    assert "passed the memory limit of 0.3 GiB while running" in outcome.detail


def test_a_damaged_bundle_and_a_failed_build_are_failures(measurer, control):
    assert "cut off" in measurer.check(TASK, control[:-40]).detail
    broken = default_of(TASK).changed(dict.fromkeys(default_of(TASK), "nonsense"))
    assert measurer.build(TASK, broken).status == "build_error"
    assert isinstance(measurer.build(TASK, default_of(TASK)), Built)


def test_a_finalist_that_dies_while_it_is_timed_takes_no_other_with_it(measurer, control, bundle_with):
    on_a_repeat = "static float *seen[999]; for (int n = 0; n < calls; n++) if (seen[n] == x) abort(); seen[calls] = x"
    dies = bundle_with(on_a_repeat)
    default, (first, second, third) = measurer.retime(TASK, [dies, bundle_with(), control], control)
    assert (first.status, first.detail) == ("crash", "it died of SIGABRT while being timed")
    assert second.control_seconds == pytest.approx(default.seconds)
    assert third == default


def test_the_baseline_library_is_checked_without_timing(measurer):
    baseline = TASK.target.baseline()
    schedule = get_backend("cpu").space(TASK.workload.operator, baseline, 1).default
    checked = measurer.check(TASK, measurer.build(TASK, schedule, baseline).bundle)
    assert isinstance(checked, Checked)
    assert "time" not in checked.phases


@pytest.mark.parametrize(
    "operator",
    [
        {"kind": "attention", "heads": 2, "head_dim": 24, "kv_heads": 1, "causal": True, "scale": 300.0},
        {"kind": "grouped_matmul", "groups": 40, "in_features": 9, "out_features": 21},
    ],
    ids=lambda operator: operator["kind"],
)
def test_real_kernels_pass_on_every_cpu_there_is(measurer, operator):
    task = task_for(operator, min(usable_cpus(), 2))
    outcome = measurer.measure(task, measurer.build(task, default_of(task)).bundle)
    assert isinstance(outcome, Measurement), outcome


def test_the_default_alone_brings_the_rates_of_the_device(measurer, control):
    rates = measurer.measure(TASK, control).rates
    assert 1e7 < rates.multiply_adds < 1e13
    assert 1e7 < rates.read_bytes < 1e13


def test_a_time_on_a_thinned_batch_is_given_for_the_whole_one(monkeypatch):
    """The clock here counts rows, so that nothing depends on the machine's speed."""
    workload = Workload.parse({"operator": LINEAR, "shapes": {"batch_size": 64, "lengths": [101]}})
    task, rows = Task(workload, host_target()), []
    monkeypatch.setattr(plan, "_PASS_WORK", 1e5)
    monkeypatch.setattr(timing, "_sample", lambda call: rows.append(len(call())) or rows[-1])
    bundle = get_backend("cpu").build(workload.operator, default_of(task), task.target, 1)
    runner = device_of(task).runner(lambda step: None)
    for _ in range(2):
        _, outcome = runner(RunRequest(task, (bundle, bundle), "trial", Limits(), 1 << 30))
        assert (outcome.seconds, outcome.by_batch_size) == (pytest.approx(64 * 101), {64: pytest.approx(64 * 101)})
    assert rows.count(64 * 101) == 1
    assert max(set(rows) - {64 * 101}) < 16 * 101


def test_a_task_that_cannot_run_here_is_refused(measurer, control):
    huge = task_for({**LINEAR, "in_features": 2**16, "out_features": 2**16})
    with pytest.raises(InputError, match="too big for this device's memory"):
        measurer.measure(huge, control)
    with pytest.raises(InputError, match="threads were asked for"):
        measurer.measure(task_for(LINEAR, usable_cpus() + 1), control)


def test_an_interrupt_ends_a_hung_call(control, bundle_with):
    hangs = bundle_with(HANG)
    with Measurer(Limits(call_seconds=3600)) as measurer:
        threading.Timer(1.5, measurer.interrupt).start()
        with pytest.raises(Interrupted):
            measurer.check(TASK, hangs)
        with pytest.raises(Interrupted):
            measurer.check(TASK, control)
        measurer.resume()
        assert isinstance(measurer.check(TASK, control), Checked)


def test_a_child_that_is_killed_once_is_no_fault_of_the_candidate(measurer, bundle_with, tmp_path):
    once = bundle_with(f'if (!symlink(".", "{tmp_path}/killed")) kill(getpid(), 9)')
    assert isinstance(measurer.check(TASK, once), Checked) and (tmp_path / "killed").is_symlink()
    assert "SIGKILL" in measurer.check(TASK, bundle_with("kill(getpid(), 9)")).detail


def test_a_failure_without_room_to_write_is_no_fault_of_the_candidate(measurer, bundle_with, monkeypatch, tmp_path):
    bundle = bundle_with("__builtin_trap()")
    measurer.start(builds_for=None)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(RagtuneError, match="set TMPDIR"):
        measurer.check(TASK, bundle)


def test_a_hung_child_dies_with_its_parent(bundle_with, tmp_path, until):
    marker, bundle = tmp_path / "running", tmp_path / "hangs.ragtune"
    bundle.write_bytes(bundle_with(f'symlink(".", "{marker}"); {HANG}'))
    script = f"""
import sys
from ragtune import Workload
from ragtune.runtime.target import host_target
from measure import plan, timing
from workers.measuring import Limits, Measurer, Task
from workers.measuring.messages import RunRequest
from workers.devices import device_of
assert "tvm" not in sys.modules
task = Task(Workload.parse({TASK.workload.to_json()}), host_target())
Measurer(Limits(call_seconds=3600)).check(task, open(sys.argv[1], "rb").read())
"""
    with psutil.Popen([sys.executable, "-c", script, bundle]) as parent:
        try:
            until(lambda: marker.is_symlink() or parent.poll() is not None)
            (child,) = parent.children()
        finally:
            parent.kill()
    until(lambda: has_ended(child))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
