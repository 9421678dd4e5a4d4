"""A child, and all that it starts, ends with its parent."""

import subprocess
import sys

import psutil
from support import is_gone, script_command, wait_until

from callq.children import Child, python

STUBBORN = ["sh", "-c", "trap '' TERM HUP; sleep 600 & echo $!; wait"]


def test_a_killed_parent_takes_any_program_and_its_group_along(tmp_path):
    source = f"""
        import os, time
        from callq.children import Child
        child = Child({STUBBORN!r})
        os.write(1, b"%d\\n" % child.pid)  # in one piece, since the shell writes here too
        time.sleep(600)
    """
    with subprocess.Popen(script_command(tmp_path, source), stdout=subprocess.PIPE) as parent:
        pids = [int(parent.stdout.readline()) for _ in range(2)]
        parent.kill()
    wait_until(lambda: all(map(is_gone, pids)))


def test_ending_a_child_that_has_exited_ends_what_it_left():
    before = psutil.Process().num_fds()
    with Child(STUBBORN, stdout=subprocess.PIPE) as child:
        left = int(child.stdout.readline())
        child.kill()
        child.wait()
        assert child.end() == -9
    wait_until(lambda: is_gone(left))
    assert psutil.Process().num_fds() <= before


def test_where_python_is_embedded_its_own_interpreter_is_found(monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", [])
    monkeypatch.setattr(sys, "executable", "/bin/false")
    command = [python(), "-c", "import sys; print(sys.prefix, sys.version)"]
    assert subprocess.check_output(command, text=True) == f"{sys.prefix} {sys.version}\n"
