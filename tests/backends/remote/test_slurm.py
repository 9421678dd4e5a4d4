"""The Slurm launcher against a real controller and node."""

import os
import stat
import subprocess
from contextlib import ExitStack

import pytest
from remote.rig import LIVENESS, PATIENCE, running
from remote.servers import SlurmCluster
from support import is_gone, script_command, wait_until

import callq
from callq_backends.launchers import Command, Slurm
from callq_backends.launchers import slurm as module
from callq_backends.remote.addresses import Address
from callq_backends.zmq import ZmqBackend

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ExitStack() as resources:
        yield SlurmCluster(resources, tmp_path_factory.mktemp("slurm"))


@pytest.fixture
def folder(tmp_path):
    (made := tmp_path / 'it\'s 100%j "here"').mkdir()
    return made


@pytest.fixture
def slurm(cluster, resources, folder, monkeypatch):
    """Each test must leave no job and no file."""
    monkeypatch.setenv("SLURM_CONF", str(cluster.conf))
    monkeypatch.setenv("SQUEUE_NAMES", "a user's filter")
    monkeypatch.chdir(folder)
    resources.enter_context(cluster.host.entered())
    yield cluster
    resources.close()
    wait_until(lambda: not cluster.jobs() and not os.listdir(folder))


def test_jobs_take_their_options_and_end_with_the_queue(slurm, queue_on, folder):
    name = 'it\'s a "job"; $(touch x)'
    launcher = Slurm(
        workers_per_job=2, job_name=name, cpus_per_task=2, setup="export MODULE=on\r\n"
    )
    q = queue_on(ZmqBackend(launcher=launcher), 3)
    q.ready().result(PATIENCE)
    assert slurm.jobs("%T %C %j") == [f"RUNNING 2 {name}"] * 2
    first, second, third = (future.result() for future in q.broadcast(os.getenv, "SLURM_JOB_ID"))
    assert first == second != third
    assert q.submit(lambda: (os.getcwd(), os.environ["MODULE"])).result() == (str(folder), "on")
    assert not list(folder.glob("*/*.key"))


@slow
def test_jobs_follow_the_demand(slurm, queue_on):
    q = queue_on(ZmqBackend(launcher=Slurm()), 4, idle_timeout=0.5)
    assert slurm.jobs() == []
    first = q.submit(os.getenv, "SLURM_JOB_ID").result(PATIENCE)
    wait_until(lambda: not slurm.jobs())
    assert q.submit(os.getenv, "SLURM_JOB_ID").result(PATIENCE) == str(int(first) + 1)


@slow
def test_a_job_may_wait_far_longer_than_the_liveness_limit(slurm, queue_on, key, folder):
    launcher = Slurm(begin=f"now+{3 * LIVENESS}")
    q = queue_on(ZmqBackend(key_file=key, launcher=launcher, liveness=LIVENESS))
    future = q.submit(os.getenv, "SLURM_JOB_ID")
    (job,) = wait_until(lambda: slurm.jobs("%i"))
    (copy,) = folder.glob("*/*.key")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (copy, copy.parent)] == [0o600, 0o700]
    script = slurm.ask("scontrol", "write", "batch_script", job, "-")
    assert "callq worker" in script[-1]
    assert key.read_text().strip() not in repr(script + slurm.ask("scontrol", "show", "job", job))
    assert future.result(PATIENCE) == job


def test_jobs_that_never_start_are_cancelled_at_shutdown(slurm):
    with callq.TaskQueue(2, backend=ZmqBackend(launcher=Slurm(hold=True))):
        wait_until(lambda: slurm.jobs() == ["PENDING"] * 2)
    assert slurm.jobs() == []


@slow
def test_a_job_that_waits_is_cancelled_once_nothing_needs_it(slurm, queue_on):
    q = queue_on(ZmqBackend(launcher=Slurm(hold=True)), idle_timeout=0.1)
    future = q.submit(abs, 1)
    wait_until(slurm.jobs)
    assert future.cancel()
    wait_until(lambda: not slurm.jobs())


@slow
def test_jobs_and_keys_do_not_outlive_a_killed_program(slurm, resources, tmp_path, folder):
    script = """
        import callq
        from callq_backends.launchers import Slurm
        from callq_backends.zmq import ZmqBackend

        q = callq.TaskQueue(2, backend=ZmqBackend(launcher=Slurm(hold=True)))
        q.ready().result()
    """
    host = resources.enter_context(running(script_command(tmp_path, script)))
    wait_until(lambda: sum(bool(file.read_text()) for file in folder.glob("*/*.job")) == 2)
    assert slurm.jobs() == ["PENDING"] * 2
    host.kill()
    wait_until(lambda: not slurm.jobs() and not os.listdir(folder))


@slow
def test_the_warning_before_the_time_limit_moves_work_to_a_new_job(slurm, queue_on, gate):
    q = queue_on(ZmqBackend(launcher=Slurm()))
    job, supervisor = q.submit(lambda: (os.getenv("SLURM_JOB_ID"), os.getppid())).result(PATIENCE)
    held = q.submit(gate.hold)
    gate.wait_for()
    subprocess.run(["scancel", "--batch", "--signal=TERM", job], check=True)
    wait_until(lambda: q.status().workers[0].state == "stopping")
    gate.open()
    assert q.submit(os.getenv, "SLURM_JOB_ID").result(PATIENCE) != job
    assert (held.result(), q.status().crashes) == ("task", 0)
    wait_until(lambda: is_gone(supervisor))


def test_slurm_is_asked_three_times_in_half_a_minute_about_all_jobs(slurm, resources, monkeypatch):
    now, polls, jobs, run = 0, [], [], module._run

    def note(*argv):
        polls.extend([now] if argv[0] == "squeue" else [])
        return run(*argv)

    monkeypatch.setattr(module, "monotonic", lambda: now)
    monkeypatch.setattr(module, "_poller", module._Poller())
    monkeypatch.setattr(module, "_run", note)
    address = Address("127.0.0.1", 1)  # the jobs are held, so none dials it
    for now in (tenth / 10 for tenth in range(700)):
        if now in (0, 0.5, 7, 18, 29):
            jobs.append(Slurm(hold=True).start(Command(0, 1, address, address, "key", "job")))
            resources.callback(jobs[-1].stop)
        assert not any(job.ended() for job in jobs)
    assert polls[0] < 5 and len(polls) > 3
    assert all(fourth - first > 30 for first, fourth in zip(polls, polls[3:], strict=False))

    slurm.ask("scancel", slurm.jobs("%i")[0])
    now += 20
    assert sum("CANCELLED" in (job.ended() or "") for job in jobs) == 1


def test_the_users_defaults_make_no_array_and_do_not_wait(slurm, queue_on, monkeypatch):
    for name, value in {"ARRAY_INX": "1-3", "WAIT": "1", "TIMELIMIT": "7"}.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    q = queue_on(ZmqBackend(launcher=Slurm(hold=True)), 2)
    wait_until(lambda: slurm.jobs("%K %l") == ["N/A 7:00"] * 2)
    q.shutdown()


@pytest.mark.parametrize(("name", "value"), [("SBATCH_CLUSTERS", "b"), ("SLURM_CLUSTERS", "a,b")])
def test_a_variable_that_sends_jobs_elsewhere_is_named(slurm, queue_on, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(callq.WorkerStartError, match=name):
        queue_on(ZmqBackend(launcher=Slurm())).ready().result(PATIENCE)


def test_sbatch_reports_its_own_stderr(slurm, queue_on):
    q = queue_on(ZmqBackend(launcher=Slurm(partition="absent")))
    with pytest.raises(callq.WorkerStartError, match="invalid partition specified: absent"):
        q.ready().result(PATIENCE)


@slow
@pytest.mark.parametrize("name", ["%j", "back\\slash %j"])
def test_a_job_that_fails_reports_its_own_stderr(slurm, queue_on, tmp_path, name, monkeypatch):
    monkeypatch.setattr(module, "_FIRST_POLL_SECONDS", 0)
    monkeypatch.setattr(module, "_LEAST_GAP_SECONDS", 0.5)
    (tmp_path / name).mkdir()
    q = queue_on(ZmqBackend(launcher=Slurm(python="/no/python", folder=tmp_path / name)))
    with pytest.raises(callq.WorkerStartError, match=r"as FAILED:\n.*/no/python: No such file"):
        q.ready().result(PATIENCE)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"array": "1-9"}, "--array"),
        ({"arr": "1-9"}, "--array"),
        ({"cluster": "other"}, "--clusters"),
        ({"setup": "#SBATCH --time=5 --wait  # it's slow"}, "--wait"),
        ({"setup": "#SBATCH -a1-9"}, "--array"),
        ({"gres": ["gpu"]}, "--gres must be text"),
        ({"workers_per_job": 0}, "workers_per_job"),
        ({"setup": ["module load"]}, "one string"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Slurm(**options)
