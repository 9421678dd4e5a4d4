"""Sharing works when the caller is short of descriptors, or closed to other processes."""

import pytest
from support import run_script


def test_more_handles_than_descriptors(tmp_path):
    source = """
        import callq, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        with callq.TaskQueue(2) as q:
            handles = [q.share(bytes([n]) * 1_100_000) for n in range(150)]
            assert list(q.map(lambda data: data[-1], handles)) == list(range(150))
    """
    run_script(tmp_path, source)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_caller_that_has_dropped_root_can_share(tmp_path, when):
    """What the kernel does at setuid, without needing a Python that another user can read."""
    source = f"""
        import callq, ctypes
        libc, SET_DUMPABLE, DROP_CAPABILITY = ctypes.CDLL(None), 4, 24
        libc.prctl(DROP_CAPABILITY, 19, 0, 0, 0)  # or root's workers could look all the same
        BIG = bytes(range(256)) * (1 << 16)
        with callq.TaskQueue(1) as q:
            if {when == "before"}:
                libc.prctl(SET_DUMPABLE, 0, 0, 0, 0)
            handle = q.share(BIG)
            libc.prctl(SET_DUMPABLE, 0, 0, 0, 0)
            assert q.submit(len, handle).result() == q.submit(lambda: len(BIG)).result() == len(BIG)
    """
    run_script(tmp_path, source)
