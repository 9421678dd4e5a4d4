"""A fork is noticed once, whether or not Python made it."""

import pytest
from support import run_script


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"])
def test_each_renewal_runs_once_in_a_fork_and_never_in_its_parent(tmp_path, fork):
    source = f"""
        import ctypes, os
        from callq import forks

        renewed = []
        forks.on_fork(lambda: (forks.notice(), renewed.append(os.getpid())))
        if child := {fork}():
            os.waitpid(child, 0)
        forks.notice()
        forks.notice()
        print(renewed == ([] if child else [os.getpid()]), flush=True)
    """
    assert run_script(tmp_path, source).stdout == "True\nTrue\n"
