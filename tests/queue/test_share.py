"""Sharing works when the caller is short of descriptors, or closed to others, and scales."""

import pytest
from support import run_script


@pytest.mark.slow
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


@pytest.mark.slow
def test_dropping_shared_objects_costs_a_worker_as_much_for_each_however_many_it_has(tmp_path):
    source = """
        import callq, os, sys, time

        CALLER = os.getpid()

        class Counted:
            def __del__(self):
                if os.getpid() != CALLER:
                    os.environ["FREED"] = str(freed() + 1)

        def freed():
            return int(os.environ.get("FREED", 0))

        def count_lines():
            def count(frame, event, _):
                state.lines += 1
                return count

            state = callq.current().state
            state.lines = 0
            sys.settrace(count)

        def cost_of_dropping(number):
            with callq.TaskQueue(1) as q:
                handles = [q.share(Counted()) for _ in range(number)]
                assert q.submit(len, handles).result() == number
                q.submit(count_lines).result()
                del handles
                while q.submit(freed).result() < number:
                    time.sleep(0.2)
                return q.submit(lambda: callq.current().state.lines).result()

        few, many = cost_of_dropping(100), cost_of_dropping(1000)
        assert few > 100 and many < 12 * few, (few, many)
    """
    run_script(tmp_path, source)
