"""A session's key raises `StateLost` once after the process of its pool has ended."""

import signal
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import slow, wait_until

from callq.named.session_keys import KeysInFile
from callq.named.state import Index, State

NAMED = 'q = callq.TaskQueue(1, name="pool")\n'
POOL = "q = callq.TaskQueue(1)"
COUNT = """
def add_one():
    state = callq.current().session
    state.count = getattr(state, "count", 0) + 1
    return state.count

def count(*keys, ttl=900):
    futures = [q.session(key, ttl=ttl).submit(add_one) for key in keys]
    return [type(f.exception()).__name__ if f.exception() else f.result() for f in futures]
"""
LOST = "StateLost"


def kill_named(client):
    (pool := client.pool()).kill()
    wait_until(lambda: f"(pid {pool.pid}) was killed" in client.output)


def test_a_newcomer_to_a_killed_named_pool_is_told_once(project):
    first = project.client(NAMED + COUNT)
    assert first("count('a', 'a', 'b', 'closed')") == [1, 2, 1, 1]
    first("q.session('closed').close()")
    kill_named(first)
    newcomer = project.client(NAMED + COUNT)
    assert newcomer("count('a', 'a', 'closed', 'new')") == [LOST, 1, 1, 1]
    assert first("count('a')") == [2]
    kill_named(first)  # before anyone has been told about "b"
    assert first("count('b', 'b', 'new', 'new')") == [LOST, 1, LOST, 1]


@pytest.mark.slow
def test_a_key_that_had_expired_is_not_lost_and_its_last_ttl_counts(project):
    client = project.client(NAMED + COUNT + "class Noted:\n def __del__(self): lib.note('freed')")
    client("q.submit(lib.hold); held = q.session('renewed', ttl=0.01).submit(add_one); 0")
    client("last = q.session('renewed').submit(add_one); open('open', 'w').close(); last.result()")
    keep = "lambda: vars(callq.current().session).update(kept=Noted())"
    client(f"q.session('brief', ttl=0.01).submit({keep}).result()")
    wait_until(lambda: project.has("notes"))
    kill_named(client)
    assert client("count('brief')") + client("count('renewed')") == [1, LOST]


@pytest.mark.parametrize("end", ["kill", slow("stop")])
def test_any_client_of_a_service_tells_the_next_one(project, way, end):
    service = project.serve(way, POOL)
    user, idle, late = (project.client(way.source() + COUNT) for _ in range(3))
    assert user("count('a', 'a', 'b', 'closed')") == [1, 2, 1, 1]
    user("q.session('closed').close()")
    user.end()
    assert idle.pids() == late.pids()
    getattr(service, end)()
    wait_until(lambda: "has stopped" in idle.output and "has stopped" in late.output)
    late.process.send_signal(signal.SIGSTOP)
    project.serve(way)
    assert idle("count('a', 'a', 'closed')") == [LOST, 1, 1]
    idle("q.session('a').close()")
    late.process.send_signal(signal.SIGCONT)
    assert late("count('a', 'b', 'b')") == [1, LOST, 1]


@pytest.mark.slow
def test_the_outdated_copy_of_an_idle_fork_brings_back_no_closed_key(project, way):
    fork = """
def fork():
    ours, theirs = socket.socketpair()
    if not (pid := os.fork()):
        theirs.recv(1), q.submit(abs, -1).result(), q.shutdown(), os._exit(0)
    return lambda: ours.send(b".") and os.waitpid(pid, 0)[1]
"""
    service = project.serve(way, POOL)
    parent = project.client("import socket\n" + way.source() + COUNT + fork)
    assert parent("count('closed', 'open')") == [1, 1]
    parent("wake = fork(); q.session('closed').close(); count('open')")
    service.kill()
    wait_until(lambda: "has stopped" in parent.output)
    project.serve(way)
    assert parent("q.submit(abs, -1).result(), wake()") == [1, 0]
    assert parent("count('closed', 'open')") == [1, LOST]


@pytest.mark.slow
def test_a_client_that_was_stopped_catches_up_with_the_keys(project, way):
    """Over TCP the pool drops it, so it comes back to the same process with an outdated copy."""
    quick = "import callq.named.peer as p\np._TICK_SECONDS, p.STUCK_SECONDS = 0.1, 0.5\n"
    service = project.serve(way, quick + POOL, "--liveness", "5")
    stopped, other = (project.client(way.source() + COUNT) for _ in range(2))
    assert stopped("count('closed')") == [1]
    stopped("stream = q.stream(range, 10**9); next(stream)")
    stopped.process.send_signal(signal.SIGSTOP)
    other("q.submit(abs, -1).result()")  # it runs once the pool has given up on the stream
    assert other("q.session('closed').close(); count('new')") == [1]
    other.end()
    stopped.process.send_signal(signal.SIGCONT)
    assert stopped("list(stream)").startswith(("TaskInterrupted", "WorkerCrashed"))
    assert stopped("count('closed', 'new')") == [1, 2]
    service.kill()
    wait_until(lambda: stopped("q.status().ready") is False)
    project.serve(way)
    assert stopped("count('new', 'new')") == [LOST, 1]


@pytest.mark.slow
def test_a_newer_copy_takes_back_a_closed_key_that_an_older_one_brought(project, way):
    service = project.serve(way, POOL)
    older, newer = (project.client(way.source() + COUNT) for _ in range(2))
    assert older("count('closed', 'reported', 'open')") == [1, 1, 1]
    assert older("q._client.mailbox._history.note = id; 0") == 0  # as if it were cut off
    newer("q.session('closed').close(); q.session('reported').close(); count('open')")
    newer.process.send_signal(signal.SIGSTOP)
    service.kill()
    wait_until(lambda: "has stopped" in older.output)
    project.serve(way)
    assert older("count('reported', 'reported')") == [LOST, 1]
    newer.process.send_signal(signal.SIGCONT)
    wait_until(lambda: "has stopped" in newer.output)
    assert newer("count('closed', 'reported', 'open')") == [1, 2, LOST]


CHANGES = st.dictionaries(
    st.text("abc", max_size=2), st.none() | st.tuples(st.integers(), st.just(1.0))
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(CHANGES, max_size=30))
def test_the_file_has_the_last_saved_keys_at_every_moment(steps):
    def saved():
        later = State(file)
        return KeysInFile(later, later.load().keys).read()

    def save():
        state.save(Index([], [], set(), None, list(keys.parts)), keys.parts)

    with tempfile.TemporaryFile(buffering=0) as file:
        state, expected = State(file), {}
        keys = KeysInFile(state, [])
        save()
        for changes in steps:
            keys.unsaved |= changes
            keys.write()
            assert saved() == expected
            save()
            expected = {key: each for key, each in (expected | changes).items() if each}
            assert saved() == expected and len(keys.parts) <= 5
