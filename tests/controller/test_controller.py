"""Push, wait and pop."""

import os
import pty
import random
import signal
import subprocess
import time
import warnings
from contextlib import suppress

import pytest
from support import run_script, script_command

import callq


@pytest.mark.filterwarnings("ignore:careful")
def test_every_ending_is_an_outcome(make, gate):
    def careful(a, b):
        warnings.warn("careful", stacklevel=1)
        return a + b

    with callq.Controller(make(seed=1)) as controller:
        controller.push(gate.hold, name="running")
        controller.push(abs, [1], name="queued")
        controller.push(careful, (1,), {"b": 2}, name="fine")
        controller.push(lambda: 1 / 0, name="wrong")
        controller.push(time.sleep, (600,), name="late", timeout=0.05)
        controller.push(os._exit, (1,), name="dead")
        gate.wait_for()
        assert controller.pop() is None
        assert not controller.wait("one", timeout=0.01)
        assert controller.saturated()
        assert controller.cancel("queued")
        assert controller.cancel("running")
        assert controller.wait()
        assert not controller.empty()
        outcomes = {outcome.name: outcome for outcome in controller.collect()}
    assert {name: outcome.status for name, outcome in outcomes.items()} == {
        "running": "cancel",
        "queued": "cancel",
        "fine": "success",
        "wrong": "error",
        "late": "timeout",
        "dead": "crash",
    }
    fine = outcomes["fine"]
    assert (fine.result, fine.warnings, fine.worker, fine.seconds > 0) == (3, ["careful"], 0, True)
    assert "1 / 0" in outcomes["wrong"].traceback
    assert len({outcome.seed for outcome in outcomes.values()}) == 6
    assert controller.empty()
    assert not controller.wait("one")
    summary = controller.summary()
    assert (summary["cancel"], summary["success"], summary["unfinished"]) == (2, 1, 0)


def test_a_name_is_in_use_until_popped(make):
    controller = callq.Controller(make(0))
    controller.push(abs, (1,), name="task-1")
    with pytest.raises(ValueError, match="in use"):
        controller.push(abs, (2,), name="task-1")
    controller.push(abs, (3,))
    assert not controller.cancel("task-1")
    assert [controller.pop()[:3], controller.pop()[:3]] == [
        ("task-1", "success", 1),
        ("task-2", "success", 3),
    ]
    controller.push(abs, (2,), name="task-1")
    with pytest.raises(TypeError, match="did you mean"):
        controller.push(len, "text")
    with pytest.raises(KeyError, match="nobody"):
        controller.cancel("nobody")


def test_a_group_routes_by_name_and_never_shares_a_stream(make):
    def group():
        return callq.Controller({"cpu": make(0, seed=1), "gpu": make(1, seed=1)})

    def draws(controller):
        draw = lambda: (os.getpid() == me, random.random())  # noqa: E731
        return [controller.push(draw, on=on).result() for on in (None, "gpu", "cpu", "gpu")]

    me = os.getpid()
    first = draws(group())
    assert [here for here, _ in first] == [True, False, True, False]
    assert len({number for _, number in first}) == 4
    assert draws(group()) == first
    with pytest.raises(ValueError, match="cpu, gpu"):
        group().push(abs, on="tpu")


@pytest.mark.slow
def test_map_hides_nothing_and_fits_a_data_frame(make, capsys):
    pandas = pytest.importorskip("pandas")
    controller = callq.Controller(make(2, seed=1, max_pending=2))
    outcomes = controller.map(lambda n: 6 // n + random.random(), [1, 0, 2, 3] * 5)
    frame = pandas.DataFrame(outcomes)
    assert list(frame.columns) == list(callq.Outcome._fields)
    assert list(frame.status) == ["success", "error", "success", "success"] * 5
    replay = controller.push(lambda: 3 + random.random(), seed=frame.seed[2])
    assert replay.result() == outcomes[2].result
    assert capsys.readouterr().err == ""


def test_terminate_cancels_everything(make, gate):
    controller = callq.Controller(make())
    controller.push(gate.hold), controller.push(gate.hold)
    gate.wait_for()
    controller.terminate()
    assert [outcome.status for outcome in controller.collect()] == ["cancel", "cancel"]


SWEEP = "import callq\ncallq.Controller(callq.TaskQueue(0)).map(lambda n: 1 / n, [0, 0, 1])\n"


def test_the_bar_counts_errors_on_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    command = script_command(
        tmp_path, "import termios; termios.tcsetwinsize(2, (24, 80))\n" + SWEEP
    )
    subprocess.run(command, stderr=theirs, check=True)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while data := terminal.read(4096):
            shown += data
    assert b"3/3" in shown
    assert b"errors=2" in shown


@pytest.mark.slow
def test_the_bar_and_output_show_in_a_notebook(tmp_path):
    cell = SWEEP + "callq.TaskQueue(1).submit(print, 'hello').result()"
    source = f"""
        from jupyter_client.manager import run_kernel
        with run_kernel() as kernel:
            assert kernel.execute_interactive({cell!r})["content"]["status"] == "ok"
    """
    pytest.importorskip("ipykernel")
    folders = dict.fromkeys(["IPYTHONDIR", "JUPYTER_DATA_DIR"], str(tmp_path))
    shown = run_script(tmp_path, source, env=folders)
    assert "errors=2" in shown.stderr
    assert "[callq worker 0] hello" in shown.stdout


def test_a_nested_queues_crash_or_timeout_is_the_tasks_error(make):
    def nested(fn, argument):
        with callq.TaskQueue(1) as inner:
            inner.options(timeout=0.05).submit(fn, argument).result()

    controller = callq.Controller(make())
    controller.push(nested, (os._exit, 1))
    controller.push(nested, (time.sleep, 600))
    controller.wait()
    assert {(outcome.status, type(outcome.error)) for outcome in controller.collect()} == {
        ("error", callq.WorkerCrashed),
        ("error", callq.TaskTimeout),
    }


def test_ctrl_c_in_a_map_leaves_the_finished_outcomes(make):
    def work(n, caller=os.getpid()):  # noqa: B008
        if n == 3:
            time.sleep(0.2)  # for the caller to be waiting
            os.kill(caller, signal.SIGINT)
            time.sleep(600)
        return n

    controller = callq.Controller(make())
    with pytest.raises(KeyboardInterrupt):
        controller.map(work, range(9))
    assert [(o.name, o.result) for o in controller.collect()] == [("0", 0), ("1", 1), ("2", 2)]
    assert controller.empty()


def test_its_repr_says_its_state(make, gate):
    controller = callq.Controller(make())
    controller.push(int, ["x"]).exception()
    controller.push(gate.hold)
    assert repr(controller) == "<callq.Controller of default: 1 unfinished, 1 to pop, 1 error>"
