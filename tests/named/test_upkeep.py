"""What passes through a named pool arrives whole, and nothing of it stays behind."""

import pytest
from support import wait_until

pytestmark = pytest.mark.slow

ARRAYS = """
    import numpy, psutil
    q = callq.TaskQueue(1, name="pool", backend=sys.argv[1], preload=sys.argv[2:])
    def samples():
        frozen = numpy.arange(1 << 18)
        frozen.flags.writeable = False
        yield from (frozen, numpy.ones((600, 600)).T, numpy.ones((0, 5)), numpy.ones(1 << 14))
    def describe(array):
        return array.shape, int(array.sum()), array.flags.writeable
    def compare(queue):
        found = []
        for array in samples():
            found += [queue.submit(describe, each).result() for each in (array, queue.share(array))]
            found += map(describe, queue.map(lambda each: each, [array, array]))
            found.append(describe(queue.submit(lambda each: each, array).result()))
            found += map(describe, queue.stream(iter, [array]))
        for data in (b"", bytearray(), b"x" * (1 << 20), bytearray(1 << 20), "x" * (1 << 20)):
            back = [queue.submit(lambda x: x, each).result() for each in (data, queue.share(data))]
            found.append([(type(each), each == data) for each in back])
        return found
"""


@pytest.mark.parametrize("how", ["subprocess", "subprocess helper", "zmq", "loky"])
def test_buffers_arrive_as_in_any_queue_and_a_killed_pool_comes_back(project, how):
    client = project.client(ARRAYS, *how.split())
    assert client("compare(q)") == client("compare(callq.TaskQueue(1, backend=sys.argv[1]))")
    assert project.client(ARRAYS, *how.split()).pids() == client.pids()
    (pool,) = project.pools()
    client("held = q.submit(lib.hold); 0")
    wait_until(lambda: project.has("task"))
    pool.kill()
    assert client("held.result()").startswith("WorkerCrashed")
    assert client("q.submit(abs, -1).result()") == 1
    client.end()


def test_a_preloaded_module_is_never_stale(project):
    source = 'q = callq.TaskQueue(1, name="pool", preload=["helper"])'
    assert project.client(source)("q.submit(lib.code).result()") == ["old", "old"]
    project.write("helper.py", 'CODE = "new"')
    assert project.client(source)("q.submit(lib.code).result()") == ["old", "new"]


def test_removing_another_script_does_not_part_the_clients(project):
    pids = project.client().pids()
    assert project.client(script="once.py").pids() == pids
    (project.path / "once.py").unlink()
    assert project.client().pids() == pids


@pytest.mark.parametrize("call", ["len, bytes(80 << 20)", "bytes, 80 << 20"])
def test_nothing_large_is_held_once_its_task_has_ended(project, call):
    client = project.client()
    pool = client.pool()
    client("q.submit(len, q.share(bytes(80 << 20))).result(); q.status(); 0")
    client(f"q.submit({call}).exception()")
    wait_until(lambda: pool.memory_info().rss < 70e6)


def test_clients_and_workers_that_have_gone_leave_nothing_in_the_pool(project):
    source = """
        import gc, numpy
        q = callq.TaskQueue(1, name="pool")
        def visit():
            with callq.TaskQueue(1, name="pool") as own:
                model, table = own.resource(lib.Model, "small"), own.share(numpy.ones(1 << 17))
                own.setup(lib.keep, "table", table, replace=True)
                own.session().submit(lambda m, t: t.sum(), model, table).result()
        def count():
            return gc.collect(), len(gc.get_objects()), len(os.listdir("/proc/self/fd"))
    """
    client = project.client(source)
    pool = client.pool()
    (folder,) = project.temporary.glob("callq-*/*")

    def after(visits):
        client(f"q.restart(); q.ready().result(); [visit() for _ in range({visits})]; 0")
        client("q.status(); q.submit(count).result()")
        in_pool = pool.num_fds(), pool.num_threads(), (folder / "state").stat().st_size >> 20
        return (folder / "record").read_bytes(), in_pool, client("q.submit(count).result()")

    record, in_pool, (_, objects, descriptors) = after(3)
    later_record, later_in_pool, (_, later_objects, later_descriptors) = after(40)
    assert later_record == record
    assert later_objects < objects + 40 and later_descriptors <= descriptors + 2
    assert all(later <= first + 2 for first, later in zip(in_pool, later_in_pool, strict=True))


def test_an_idle_worker_leaves_and_the_next_has_the_swapped_model(project):
    source = """
        q = callq.TaskQueue(1, name="pool", idle_timeout=0.05)
        model = q.resource(lib.Model, "small")
    """
    first, second = project.client(source), project.client(source)
    first('q.swap(model, lib.Model, "large").result()')
    wait_until(lambda: second("q.status().workers") == [])
    assert second("q.submit(model.version).result()") == "large"


def test_a_task_can_open_a_queue_of_its_own_named_or_not(project):
    source = """
        def nested(name):
            with callq.TaskQueue(2, name=name) as inner:
                return inner.submit(os.getppid).result() - os.getppid()
        q = callq.TaskQueue(2, name="pool")
    """
    client = project.client(source)
    same, other, plain = client('[q.submit(nested, n).result() for n in ("pool", "other", None)]')
    assert same == 0 and other != 0 and plain != 0


def test_each_client_has_the_seeds_of_a_queue_with_no_name(project):
    draw = (
        "[callq.TaskQueue(1, seed=5, name=n).submit(random.random).result() for n in ('a', None)]"
    )
    first, second = (project.client("import random")(draw) for _ in range(2))
    assert first == second == [first[0]] * 2


def test_a_client_whose_stdout_is_blocked_holds_up_only_its_own_task(project):
    source = """
        import threading
        q, unblocked = callq.TaskQueue(2, name="pool"), threading.Event()
        class Blocked:
            def write(self, text):
                lib.note("blocked")
                unblocked.wait()
            def flush(self):
                pass
        def shout():
            for _ in range(20_000):
                print("x" * 1000)
    """
    first, second = project.client(source), project.client(source)
    second.pids()
    first("sys.stdout = Blocked(); loud = q.submit(shout); 0")
    wait_until(lambda: first("q._client.reports._congested"))
    assert second('[q.submit(lib.speak, "heard").result() for _ in range(20)]') == [None] * 20
    assert second.output.count("] heard") == 40
    assert first("unblocked.set(); loud.result()") is None


@pytest.mark.parametrize("name", ["pool", None])
def test_a_replacement_that_loads_newer_code_is_logged_and_a_restart_is_not(project, name):
    client = project.client(f"q = callq.TaskQueue(2, name={name!r})")
    codes = "[future.result()[1] for future in q.broadcast(lib.code)]"
    assert client(codes) == ["old", "old"]
    project.write("helper.py", 'CODE = "newer"')
    client("q.options(worker=1).submit(os._exit, 1).exception()")
    assert client(codes) == ["old", "newer"]
    assert "helper.py, which has changed" in client.output and "restart()" in client.output
    project.write("helper.py", 'CODE = "newest"')
    assert client(f"q.restart(); {codes}") == ["newest", "newest"]
    assert client.output.count("has changed") == 1
