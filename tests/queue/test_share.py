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


def test_dropping_a_shared_object_costs_a_worker_nothing_for_each_of_the_others(tmp_path):
    """It counts the lines that run from the freeing of one to that of the next, with no task."""
    source = """
        import callq, os, sys

        class LineCounter:
            lines = 0

            def __call__(self, *_):
                self.lines += 1
                return self

        class Reporting:
            def __del__(self):
                if isinstance(counter := sys.gettrace(), LineCounter):
                    with open("freed", "w") as fifo:
                        print(counter.lines, file=fifo)

        def cost_of_a_drop(others):
            with callq.TaskQueue(1) as q, open(os.open("freed", os.O_RDWR)) as fifo:
                kept = [q.share([n]) for n in range(others)]
                dropped = [q.share(Reporting()) for _ in range(2)]
                assert q.submit(len, kept + dropped).result() == others + 2
                q.submit(lambda: sys.settrace(LineCounter())).result()
                dropped.clear()
                first, second = int(fifo.readline()), int(fifo.readline())
                return second - first

        os.mkfifo("freed")
        alone, among_others = cost_of_a_drop(0), cost_of_a_drop(1000)
        assert alone > 0 and among_others < alone + 1000, (alone, among_others)
    """
    run_script(tmp_path, source)
