"""Short tasks that are sent ahead over a link, and what is promised of them meanwhile."""

import concurrent.futures
import os
from contextlib import closing

import pytest
from remote.rig import PATIENCE, Proxy
from support import wait_until

import callq
from callq.testing.tasks import Model, load

pytestmark = pytest.mark.slow

# With a round trip this long, a task still counts as short on a busy machine.
DELAY = 0.04


@pytest.fixture
def step(gate):
    """The one function of most tasks here. It lists its runs, and is short unless told to hold."""

    def step(n, then=None):
        with open(gate.folder / "runs", "a") as runs:
            print(n, file=runs)
        if then == "hold":
            gate.hold()
        return os._exit(1) if then == "crash" else n

    return step


@pytest.fixture
def runs(gate):
    """What has run, in order, apart from the tasks that measured the function."""
    path = gate.folder / "runs"
    return lambda: [n for n in map(int, path.read_text().split()) if n >= 0]


@pytest.fixture
def link(resources, port):
    return resources.enter_context(closing(Proxy(port, delay=DELAY)))


@pytest.fixture
def start(listen, worker, link, step):
    """A queue whose first worker is across the link. Each worker has found `step` short."""

    def start(workers=1):
        q = listen(workers, liveness=3600)
        q.far = worker(address=link.address)
        for index in range(workers):
            if index:
                worker()
            for _ in range(2):  # the first run imports what it needs
                q.options(worker=index).submit(step, -1).result(PATIENCE)
        return q

    return start


def results(futures):
    return [future.result(PATIENCE) for future in futures]


def test_tasks_do_not_wait_for_replies_and_a_lost_machine_fails_all_that_it_held(
    start, link, step, runs, worker
):
    q = start()
    link.to_queue.clear()
    futures = [q.submit(step, n) for n in range(400)]
    wait_until(lambda: len(runs()) > 1)
    q.far.kill()
    worker()
    link.resume()
    errors = {n: future.exception(PATIENCE) for n, future in enumerate(futures)}
    assert {type(error) for error in errors.values()} <= {type(None), callq.WorkerCrashed}
    assert sum(map(bool, errors.values())) <= 256
    assert len(runs()) == len(set(runs()))
    assert {n for n, error in errors.items() if not error} <= set(runs())


def test_a_lost_machine_runs_nothing_again_but_what_has_retries(start, link, step, runs, worker):
    q = start()
    link.stall()
    plain, retried = q.submit(step, 0), q.options(retries=1).submit(step, 1)
    assert plain.running() and retried.running()
    q.far.kill()
    q.far.wait()
    link.resume()
    worker()
    assert isinstance(plain.exception(PATIENCE), callq.WorkerCrashed)
    assert (retried.result(PATIENCE), runs()) == (1, [1])


def test_a_workers_crash_fails_only_its_own_task(start, step, runs):
    q = start()
    futures = [q.submit(step, n, "crash" if n == 7 else None) for n in range(30)]
    assert [n for n, future in enumerate(futures) if future.exception(PATIENCE)] == [7]
    assert runs() == list(range(30))


def test_tasks_behind_a_long_one_go_to_another_worker(start, step, runs, worker, gate):
    q = start()
    long, *rest = [q.submit(step, n, None if n else "hold") for n in range(20)]
    assert rest[0].running()
    q.resize(2)
    worker()
    assert results(rest) == list(range(1, 20))
    gate.open()
    assert (long.result(PATIENCE), sorted(runs())) == (0, list(range(20)))


def test_cancel_answers_at_once_and_truly_on_a_stalled_link(start, link, step, runs):
    q = start()
    link.stall()
    futures = [q.submit(step, n) for n in range(300)]
    kept = [n for n, future in enumerate(futures) if not future.cancel()]
    assert 1 < len(kept) <= 256
    link.resume()
    assert results(futures[n] for n in kept) == kept
    q.shutdown()
    assert runs() == kept


def test_a_stalled_link_holds_up_no_other_worker_even_at_a_setup(start, link, step):
    q = start(2)
    link.stall()
    held = [q.options(worker=0).submit(step, n) for n in range(5)]
    assert held[-1].running()
    earlier = [q.submit(step, n) for n in range(20)]
    setup, later = q.setup(load, "m"), [q.submit(step, n) for n in range(20)]
    assert results(later) == list(range(20))
    link.resume()
    assert (results(held + earlier), setup.result(PATIENCE)) == ([*range(5), *range(20)], None)


def test_an_interrupt_stops_just_its_own_task(start, link, step, runs, gate):
    q = start()
    running, behind, last = q.submit(step, 0, "hold"), q.submit(step, 1), q.submit(step, 2)
    gate.wait_for()
    link.stall()
    assert behind.interrupt() and running.interrupt()
    link.resume()
    assert isinstance(running.exception(PATIENCE), callq.TaskInterrupted)
    assert (last.result(PATIENCE), behind.status, runs()) == (2, "cancel", [0, 2])
    assert q.status().crashes == 0


def test_an_urgent_task_overtakes_those_that_were_sent_ahead(start, link, step, runs, gate):
    q = start()
    futures = [q.submit(step, n, None if n else "hold") for n in range(5)]
    gate.wait_for()
    futures.append(q.options(priority=1).submit(step, 9))
    q.stack(0).result(PATIENCE)  # which crosses the link behind the recall
    gate.open()
    results(futures)
    assert runs() == [0, 9, 1, 2, 3, 4]


def test_a_task_with_a_deadline_is_never_out_of_reach(start, link, step, runs):
    q = start()
    link.stall()
    first, late = q.submit(step, 0), q.options(deadline=0.1).submit(step, 1)
    assert isinstance(late.exception(PATIENCE), callq.TaskTimeout)
    link.resume()
    assert (results([first, q.submit(step, 2)]), runs()) == ([0, 2], [0, 2])


def test_shutdown_cancels_what_waits_behind_a_long_task(start, step, runs, gate):
    q = start()
    long, *rest = [q.submit(step, n, None if n else "hold") for n in range(20)]
    gate.wait_for()
    q.shutdown(wait=False, cancel_futures=True)
    assert not concurrent.futures.wait(rest, PATIENCE).not_done
    gate.open()
    assert (long.result(PATIENCE), runs()) == (0, [0])
    assert all(future.cancelled() for future in rest)


def test_a_session_keeps_its_order_through_recalls(start, step, runs):
    q = start()
    session, futures = q.session(), []
    for n in range(200):
        futures.append(session.submit(step, n))
        if not n % 50:
            q.options(priority=1).submit(step, -1).result(PATIENCE)
    assert results(futures) == runs() == list(range(200))


def test_setups_and_swaps_keep_their_place_among_tasks_that_are_ahead(start):
    def look(model):
        return getattr(callq.current().state, "model", None), model.version()

    q = start(2)
    model = q.resource(Model, "old")
    before = [q.submit(look, model) for _ in range(300)]
    q.setup(load, "m")
    between = [q.submit(look, model) for _ in range(300)]
    q.swap(model, Model, "new").result(PATIENCE)
    assert set(results([q.submit(look, model) for _ in range(300)])) == {("m", "new")}
    assert set(results(before)) == {(None, "old")}
    assert {state for state, _ in results(between)} == {"m"}


def test_a_maps_chunks_go_ahead_too(start, link, step, runs):
    q = start()
    link.to_queue.clear()
    mapped = q.map(step, range(100), timeout=PATIENCE)
    wait_until(lambda: len(runs()) > 1)  # an unmeasured map's chunks have one item
    link.resume()
    assert list(mapped) == sorted(runs()) == list(range(100))
