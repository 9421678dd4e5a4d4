"""Resources, swaps and restarts, where they meet set-ups, crashes and each other."""

import asyncio
import atexit
import os
import signal
import time
from concurrent.futures import FIRST_COMPLETED, wait

import pytest

import callq
from callq.testing.tasks import PATIENCE, Model, eventually, load, model, note, throw


def after_a_restart(q, fn):
    q.restart()
    q.ready().result(PATIENCE)
    return [future.result(PATIENCE) for future in q.broadcast(fn)]


def test_a_later_worker_builds_a_swapped_resource_after_what_came_before_the_swap(make):
    q = make()
    swapped, words = q.resource(Model, "old"), q.resource(Model, "words")
    q.setup(load, "settings")
    q.swap(swapped, lambda given: Model(f"{given.name} and {model()}"), words).result(PATIENCE)
    assert after_a_restart(q, swapped.version) == ["words and settings"]


def test_a_resource_is_never_both_swapped_and_used_by_a_setup(make, gate):
    q = make()
    used, swapped = q.resource(Model, "used"), q.resource(Model, "old")
    q.setup(used.count)
    with pytest.raises(ValueError, match="a set-up or another resource's factory uses it"):
        q.swap(used, Model, "new")
    swap = q.swap(swapped, lambda: (gate.hold(), Model("new"))[1])
    with pytest.raises(ValueError, match="wait for the swap"):
        q.setup(swapped.count)
    gate.open()
    swap.result(PATIENCE)
    q.setup(swapped.count)
    assert after_a_restart(q, swapped.count) == [2]


def test_a_factory_that_failed_on_one_worker_only_is_tried_again_there(make, gate):
    def flaky():
        if callq.current().worker == 0 and not gate.is_marked("mended"):
            raise ConnectionError("the store is away")
        return Model("built")

    q = make(2)
    handle, pinned = q.resource(flaky), q.options(worker=0)
    pid = pinned.submit(os.getpid).result(PATIENCE)
    assert isinstance(pinned.submit(handle.version).exception(PATIENCE), callq.ResourceError)
    gate.mark("mended")
    eventually(lambda: pinned.submit(handle.version).exception(PATIENCE) is None)
    assert pinned.submit(os.getpid).result(PATIENCE) == pid


def test_a_factory_that_fails_on_a_slow_starter_fails_only_its_own_tasks(make, gate):
    def flaky():
        if callq.current().worker == 0:
            raise ConnectionError("the store is away")
        return Model("built")

    q = make(2, idle_timeout=600, initializer=lambda: callq.current().worker or gate.hold())
    handle, pinned = q.resource(flaky), q.options(worker=0)  # before any worker is launched
    unrelated = pinned.submit(abs, -1)
    gate.wait_for()
    q.options(worker=1).submit(handle.version).result(PATIENCE)
    gate.open()
    assert unrelated.result(PATIENCE) == 1
    assert isinstance(pinned.submit(handle.version).exception(PATIENCE), callq.ResourceError)


def test_a_first_build_that_hangs_ends_by_its_timeout_or_when_it_is_dropped(make, gate):
    q = make()
    pid = q.submit(os.getpid).result(PATIENCE)
    limited = q.options(timeout=0.1).resource(time.sleep, 600)
    error = q.submit(repr, limited).exception(PATIENCE)
    assert (type(error), type(error.__cause__)) == (callq.ResourceError, callq.TaskTimeout)
    dropped = q.resource(gate.hold)
    gate.wait_for()
    with pytest.raises(TypeError, match="only a task can test it"):
        bool(dropped.is_loaded)
    del dropped
    assert q.submit(os.getpid).result(PATIENCE) == pid


def test_a_crash_during_a_build_that_works_elsewhere_does_not_bar_later_workers(make, gate):
    def factory():
        if callq.current().worker == 1 and not gate.is_marked("crash"):
            gate.hold("crash")
            os._exit(1)
        return Model("sound")

    q = make(2)
    q.ready().result(PATIENCE)
    built = q.resource(factory)
    assert q.options(worker=0).submit(built.version).result(PATIENCE) == "sound"
    gate.open()
    eventually(lambda: q.status().crashes)
    assert after_a_restart(q, built.version) == ["sound", "sound"]


def test_a_swap_behind_a_setup_and_a_task_that_awaits_a_restart_ends(make, gate):
    q = make(2)
    swapped = q.resource(Model, "old")
    q.ready().result(PATIENCE)
    for index in range(2):
        q.options(worker=index).submit(gate.hold, str(index))
        gate.wait_for(str(index))
    old = {worker.pid for worker in q.status().workers}
    q.restart()
    pids = q.broadcast(os.getpid)
    q.setup(load, "settings")
    swap = q.swap(swapped, Model, "new")
    q.status()
    gate.open()
    swap.result(PATIENCE)
    assert old.isdisjoint(future.result() for future in pids)


def test_an_item_that_is_retried_before_a_setup_costs_no_worker(make, gate):
    def second_time(items):
        gate.hold()
        return [callq.current().attempt == 2 or ValueError() for _ in items]

    q = make()
    pid = q.submit(os.getpid).result(PATIENCE)
    item = q.options(retries=1).batched(second_time, max_size=2, max_wait=PATIENCE).submit(0)
    q.setup(load, "settings")
    q.status()
    gate.open()
    assert item.result(PATIENCE / 2)
    assert q.submit(os.getpid).result(PATIENCE) == pid


def test_a_shutdown_during_a_restart_still_runs_a_task_for_a_later_worker(make, gate):
    q = make(2)
    q.ready().result(PATIENCE)
    q.options(worker=1).submit(gate.hold)
    gate.wait_for()
    q.options(worker=0).submit(lambda: atexit.register(gate.hold) and None).result(PATIENCE)
    q.restart()
    last = q.options(worker=1).submit(abs, -1)
    q.shutdown(wait=False)
    gate.open()
    assert last.result(PATIENCE) == 1


def test_a_swap_whose_factory_reads_the_old_version_as_a_global_is_refused(make):
    q, script = make(), {"__name__": "script"}
    exec("def factory(): return MODEL.name", script)
    swapped = script["MODEL"] = q.resource(Model, "old")
    with pytest.raises(ValueError, match="from the old one"):
        q.swap(swapped, script["factory"])
    assert after_a_restart(q, swapped.version) == ["old"]


def test_a_factory_that_crashes_the_first_worker_on_demand_fails_only_its_users(make):
    q = make(idle_timeout=PATIENCE)
    broken = q.resource(os._exit, 7)
    q.status()
    assert q.submit(abs, -1).result(PATIENCE) == 1
    assert q.submit(broken.version).exception(PATIENCE).__cause__.exitcode == 7


def test_a_session_opened_during_a_restart_keeps_its_state(make, gate):
    def count():
        session = callq.current().session
        session.count = getattr(session, "count", 0) + 1
        return session.count

    q = make(2, initializer=lambda: gate.is_marked("slow") and gate.hold())
    q.ready().result(PATIENCE)
    gate.mark("slow")
    q.restart()
    sessions = [q.session() for _ in range(3)]
    counts = [[each.submit(count), each.submit(count)] for each in sessions]
    gate.wait_for()
    gate.open()
    q.ready().result(PATIENCE)
    for each, (first, second) in zip(sessions, counts, strict=True):
        assert (first.result(), second.result(), each.submit(count).result()) == (1, 2, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: throw(OSError("the hub is down")), "OSError: the hub is down"),
        (lambda: time.sleep(600), "ran past its timeout of 1 s"),
        (lambda: sum(range(10**15)), "ran past its time limit"),
        (lambda: os._exit(7), "exited with code 7"),
    ],
    ids=["raises", "hangs", "hangs in native code", "crashes"],
)
def test_a_factory_that_fails_in_a_replacement_costs_only_its_own_tasks(make, gate, fault, cause):
    def download():
        return fault() if gate.is_marked("down") and not gate.is_marked("up") else Model("ranker")

    q = make(grace=0.1)
    ranker, embedder = q.options(timeout=1).resource(download), q.resource(Model, "embedder")
    q.submit(ranker.version).result(PATIENCE)
    gate.mark("down")
    q.submit(os._exit, 1).exception(PATIENCE)
    assert q.submit(embedder.version).result(PATIENCE) == "embedder"
    with pytest.raises(callq.ResourceError, match=cause):
        q.submit(ranker.version).result(PATIENCE)
    assert cause in q.status().resources[0].error
    gate.mark("up")
    assert after_a_restart(q, ranker.version) == ["ranker"]


@pytest.mark.slow
def test_a_factory_that_has_killed_a_worker_is_tried_again(make, gate):
    q = make()
    model = q.resource(lambda: Model("built") if gate.is_marked("room") else os._exit(9))
    assert isinstance(q.submit(model.version).exception(PATIENCE), callq.ResourceError)
    gate.mark("room")
    eventually(lambda: q.status().ready)
    assert q.submit(model.version).result(PATIENCE) == "built"


def test_tasks_go_to_the_workers_that_have_their_resource(make):
    q = make(2)
    model = q.resource(lambda: Model("built") if callq.current().worker else throw(OSError()))
    q.ready().result(PATIENCE)
    assert {each.result() for each in [q.submit(model.version) for _ in range(200)]} == {"built"}
    assert (q.status().ready, q.status().resources[0].workers) == (True, 1)


def test_a_session_keeps_its_order_behind_a_task_that_awaits_a_resource(make, gate):
    q = make(2)
    sessions = [q.session(), q.session()]
    q.submit(abs, 1).result(PATIENCE)
    slow = q.resource(gate.hold)
    futures = [(each.submit(note, slow), each.submit(note, "second"))[1] for each in sessions]
    gate.wait_for()
    gate.open()
    assert [future.result(PATIENCE) for future in futures] == [["task", "second"]] * 2


def test_coroutines_go_on_while_a_new_resource_is_built(make, gate):
    q = make(2, concurrency=8)
    q.ready().result(PATIENCE)
    running = [q.submit(asyncio.sleep, 0.01 * n) for n in range(8)]
    running[0].result(PATIENCE)
    slow = q.resource(gate.hold)
    while not gate.is_marked("task"):  # so that neither worker would ever be free by itself
        running.append(q.submit(asyncio.sleep, 0.05))
        running.pop(0).result(PATIENCE)
    for future in (*running, q.submit(asyncio.sleep, 0)):
        future.result(PATIENCE / 2)
    gate.open()
    assert [future.result(PATIENCE) for future in q.broadcast(str, slow)] == ["task"] * 2


def test_a_factory_that_keeps_failing_keeps_no_idle_worker(make):
    q = make(idle_timeout=0.5)
    broken = q.resource(throw, OSError())
    assert isinstance(q.submit(repr, broken).exception(PATIENCE), callq.ResourceError)
    eventually(lambda: not q.status().workers)


@pytest.mark.parametrize("loaded", ["by a factory", "by a task"])
def test_a_memory_limit_below_the_models_size_lets_tasks_end_and_is_named(make, caplog, loaded):
    def weights():
        load(b"x" * 100_000_000)

    q = make(max_memory=90_000_000)
    task = (repr, q.resource(weights)) if loaded == "by a factory" else (weights,)
    for future in [q.submit(*task) for _ in range(3)]:
        future.result(PATIENCE)
    eventually(lambda: "more than max_memory (90,000,000)" in caplog.text)
    assert loaded == "by a task" or q.status().workers[0].finished == 3


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_to_every_worker_drains_the_backlog_and_loads_nothing(make, gate, workers):
    q = make(workers, initializer=lambda: gate.mark(f"loaded by {os.getpid()}"))
    q.ready().result(PATIENCE)
    pids = {worker.pid for worker in q.status().workers}
    futures = [q.submit(lambda: time.sleep(0.1 * workers) or os.getpid()) for _ in range(10)]
    for pid in pids:
        os.kill(pid, signal.SIGTERM)
    assert {future.result(PATIENCE) for future in futures} <= pids
    q.shutdown()
    assert len(list(gate.folder.glob("loaded*"))) == workers


def test_workers_that_were_all_signalled_are_replaced_if_the_program_goes_on(make):
    q = make(2, grace=1)
    q.ready().result(PATIENCE)
    old = {worker.pid for worker in q.status().workers}
    for pid in old:
        os.kill(pid, signal.SIGTERM)
    eventually(lambda: len({worker.pid for worker in q.status().workers} - old) == 2)
    assert q.status().crashes == 0


def test_a_task_waits_for_a_new_resource_however_it_reaches_it(make):
    q, script = make(2), {"__name__": "script", "NEW": None}
    exec("def read(): return NEW\nclass Reader:\n def read(self): return NEW", script)
    reader = q.resource(script["Reader"])
    q.submit(reader.read).result(PATIENCE)
    for number, use in enumerate(
        [
            lambda: q.submit(script["read"]).result(),
            lambda: q.submit(reader.read).result(),
            lambda: q.submit(sum, q.share([script["NEW"]])).result(),
            lambda: next(q.map(int, [script["NEW"]])),
            lambda: q.batched(list, max_size=2).submit(script["NEW"]).result(),
        ]
    ):
        q.ready().result(PATIENCE)
        script["NEW"] = q.resource(lambda number: time.sleep(0.1) or number, number)
        assert use() == number


def fail_on_the_second_worker():
    if callq.current().worker == 1:
        raise OSError("no device")
    return Model("good")


def test_new_sessions_avoid_a_worker_whose_factory_has_failed(make):
    q = make(2)
    built = q.resource(fail_on_the_second_worker)
    q.ready().result(PATIENCE)
    futures = [q.session(key).submit(built.version) for key in (*"abcd", None, None)]
    assert [future.result(PATIENCE) for future in futures] == ["good"] * 6


def test_a_key_whose_tasks_lacked_a_resource_moves_to_a_worker_that_has_it(make, gate):
    q = make(2)
    built = q.resource(lambda: gate.hold() and fail_on_the_second_worker())
    futures = [q.session(key).submit(built.version) for key in "ab"]
    q.status()  # so that both keys are placed
    gate.open()
    assert {type(each.exception(PATIENCE)) for each in futures} == {callq.ResourceError, type(None)}
    assert [q.session(key).submit(built.version).result(PATIENCE) for key in "ab"] == ["good"] * 2


def test_a_key_with_no_state_leaves_a_worker_that_cannot_start(make, gate):
    def start():
        if callq.current().worker == 1:
            gate.hold()
        fail_on_the_second_worker()

    q = make(2, initializer=start)
    futures = [q.session(key).submit(lambda: callq.current().worker) for key in "ab"]
    assert len(wait(futures, PATIENCE, FIRST_COMPLETED).done) == 1
    gate.open()
    assert [future.result(PATIENCE) for future in futures] == [0, 0]
