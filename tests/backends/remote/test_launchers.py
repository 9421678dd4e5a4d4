"""Launchers that users write, and SSH against a real sshd."""

import os
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from remote.rig import PATIENCE, Here, Host, is_listening, running
from remote.servers import start_sshd
from support import free_port, is_gone, run_script, script_command, wait_until

import callq
from callq_backends.launchers import SSH, Launcher, Process
from callq_backends.zmq import ZmqBackend


class Shell(Launcher):
    def __init__(self, script):
        self.script = script

    def start(self, command):
        return Process(["sh", "-c", self.script, "sh", *command.argv()], command.key)


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    with ExitStack() as resources:
        yield start_sshd(resources, tmp_path_factory.mktemp("sshd"))


def failure(queue_on, launcher, **options):
    error = queue_on(ZmqBackend(launcher=launcher, **options)).submit(abs, 1).exception(PATIENCE)
    assert isinstance(error, callq.WorkerStartError)
    return str(error)


def test_a_failed_launch_reports_its_stderr(queue_on):
    message = failure(queue_on, Shell("echo out of quota >&2; exit 7"))
    assert "sh exited with code 7:\nout of quota" in message


def test_a_failure_is_logged_once_while_other_workers_carry_on(queue_on, caplog):
    class Partly(Launcher):
        def start(self, command):
            failing = ["sh", "-c", "echo no room for $$ >&2; exit 1"]
            return Process(failing if command.place else command.argv(), command.key)

    q = queue_on(ZmqBackend(launcher=Partly()), 2)
    assert isinstance(q.ready().exception(PATIENCE), callq.WorkerStartError)
    assert q.submit(abs, -1).result(PATIENCE) == 1
    assert caplog.text.count("a launch failed: sh exited with code 1:\nno room") == 1


def test_a_launcher_that_raises_is_reported(queue_on):
    class Broken(Launcher):
        def start(self, command):
            return Process(["no-such-program"], command.key)

    assert "No such file or directory: 'no-such-program'" in failure(queue_on, Broken())


def test_a_launcher_that_exits_or_cannot_place_a_worker_is_reported(queue_on):
    class Exits(Launcher):
        def start(self, command):
            sys.exit("no cluster today")

    class Misplaces(Here):
        def place(self, worker):
            raise LookupError("no host for it")

    assert "no cluster today" in failure(queue_on, Exits())
    assert "no host for it" in failure(queue_on, Misplaces())


@pytest.mark.slow
def test_a_launched_worker_that_cannot_reach_the_queue_says_so(queue_on):
    nowhere = f"tcp://127.0.0.1:{free_port()}"
    assert f"cannot reach the queue at {nowhere}" in failure(queue_on, Here(), advertise=nowhere)


def test_a_slow_launcher_holds_nothing_up(queue_on):
    class Slow(Launcher):
        def start(self, command):
            assert command.key not in repr(command)
            assert command.place == 0 or proceed.wait(PATIENCE)
            return Process(command.argv(), command.key)

    proceed = threading.Event()
    q = queue_on(ZmqBackend(launcher=Slow()), 2)
    assert q.submit(abs, -1).result(PATIENCE) == 1
    proceed.set()
    q.ready().result(PATIENCE)


def test_a_supervisor_outlasts_a_crash_and_is_launched_again_if_lost(queue_on, capfd):
    q = queue_on(ZmqBackend(launcher=Here()), output="inherit")
    supervisor = q.submit(os.getppid).result(PATIENCE)
    assert q.submit(os._exit, 1).exception().exitcode == 1
    assert q.submit(os.getppid).result() == supervisor
    psutil.Process(supervisor).kill()
    wait_until(lambda: q.status().crashes == 2)
    assert q.submit(lambda: print("seen") or os.getppid()).result(PATIENCE) != supervisor
    assert "seen" in capfd.readouterr().out


def test_a_volunteer_may_take_the_seat_of_a_launch_that_waits(queue_on, worker, key, tmp_path):
    launcher = Shell(f"echo $$ > {tmp_path}/pid; exec sleep 600")
    q = queue_on(backend := ZmqBackend(key_file=key, launcher=launcher))
    waiting = int(
        wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
    )
    volunteer = worker(address=backend.address)
    assert q.submit(os.getppid).result(PATIENCE) == volunteer.pid
    wait_until(lambda: is_gone(waiting))


def test_a_launch_does_not_outlive_a_killed_program(resources, tmp_path):
    script = """
        import time
        from callq_backends.launchers import Process

        launch = Process(["sleep", "600"], "key")
        print(flush=True)
        time.sleep(600)
    """
    host = resources.enter_context(
        running(script_command(tmp_path, script), stdout=subprocess.PIPE)
    )
    host.stdout.readline()
    children = psutil.Process(host.pid).children()
    assert len(children) == 1
    host.kill()
    wait_until(lambda: all(is_gone(child.pid) for child in children))


def test_ssh_shares_workers_out_and_keeps_text_as_text(queue_on, sshd, tmp_path, key):
    python = tmp_path / 'it\'s a "python"; $(touch x)'
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o700)
    launcher = SSH(["one", "two"], python=python, options=sshd)
    q = queue_on(ZmqBackend(key_file=key, launcher=launcher), 3)
    q.ready().result(PATIENCE)
    first, second, third = (future.result() for future in q.broadcast(os.getppid))
    assert first == third != second
    assert q.submit(os.getenv, "SSH_CONNECTION").result().startswith("127.0.0.1")
    assert psutil.Process(first).cmdline()[-4:-2] == ["--workers", "2"]
    ours = psutil.Process().children(recursive=True)
    assert {first, second} <= {each.pid for each in ours}
    for process in ours:
        with suppress(psutil.NoSuchProcess):
            assert key.read_text().strip() not in repr((process.cmdline(), process.environ()))
    q.shutdown()
    wait_until(lambda: is_gone(first) and is_gone(second))
    assert "ssh" not in [child.name() for child in psutil.Process().children()]


def test_ssh_workers_find_the_callers_folder_and_modules(sshd, tmp_path):
    (tmp_path / "data.txt").write_text("found")
    (tmp_path / "project.py").write_text("def read():\n    return open('data.txt').read()\n")
    script = f"""
        import callq, project
        from callq_backends.launchers import SSH
        from callq_backends.zmq import ZmqBackend

        launcher = SSH("one", options={list(map(str, sshd))})
        q = callq.TaskQueue(1, backend=ZmqBackend(launcher=launcher))
        q.submit(project.read).add_done_callback(lambda future: print(future.result()))
    """
    finished = run_script(tmp_path, script)
    assert (finished.stdout, finished.stderr) == ("found\n", "")


@pytest.mark.parametrize("ending", ["shutdown", "kill"])
def test_ssh_uses_a_master_connection_and_leaves_it_as_it_was(resources, tmp_path, ending):
    def listening():
        rows = Path("/proc/thread-self/net/tcp").read_text().splitlines()
        return {row.split()[1] for row in rows if row.split()[3] == "0A"}

    resources.enter_context(Host(resources, "localhost").entered())
    options, own = list(map(str, start_sshd(resources, tmp_path))), free_port()
    with open(options[1], "a") as config:
        config.write(f'ControlPath "100%% %n"\nRemoteForward 127.0.0.1:{own} 127.0.0.1:1\n')
    resources.enter_context(running(["ssh", *options, "-M", "-N", "one"], cwd=tmp_path))
    wait_until(lambda: (tmp_path / "100% one").exists() and is_listening(own))
    (tmp_path / "user").unlink()  # as with a second factor, only the master gets in
    before = listening()
    script = f"""
        import callq
        from callq_backends.launchers import SSH
        from callq_backends.zmq import ZmqBackend

        with callq.TaskQueue(1, backend=ZmqBackend(launcher=SSH("one", options={options}))) as q:
            print(q.submit(pow, 2, 8).result(), flush=True)
            input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    host = resources.enter_context(running(script_command(tmp_path, script), cwd=tmp_path, **pipes))
    assert host.stdout.readline() == b"256\n"
    assert len(listening() - before) == 2  # the queue and its tunnel
    if ending == "kill":
        host.kill()
    host.communicate(b"\n", PATIENCE)
    wait_until(lambda: listening() == before)


def test_ssh_reports_its_own_stderr(queue_on, sshd):
    message = failure(queue_on, SSH("one", options=["-p", str(free_port()), *sshd]))
    assert "ssh exited with code 255" in message
    assert "Connection refused" in message


@pytest.mark.slow
def test_ssh_reports_a_missing_interpreter(queue_on, sshd):
    message = failure(queue_on, SSH("one", python="~/no python", options=sshd))
    assert "no python: No such file" in message


@pytest.mark.parametrize("hosts", [[], [""], ["-oProxyCommand=true"], ["one two"], [7]])
def test_ssh_refuses_what_is_no_host(hosts):
    with pytest.raises(ValueError, match="host"):
        SSH(hosts)
