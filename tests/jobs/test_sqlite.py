import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

import callq
from callq.jobs import ResultLost, StoreError, SubscriptionLost
from callq.jobs.operations import ExtendLeases
from callq.jobs.stores.sqlite import topics


@pytest.fixture
def uri(tmp_path):
    return str(tmp_path / "store" / "jobs.db")


def execute(path, sql):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(sql).fetchall()


def skip_ahead(monkeypatch, seconds, clock="time"):
    read = getattr(time, clock)
    monkeypatch.setattr(time, clock, lambda: read() + seconds)


@pytest.mark.parametrize(
    ("change", "message"),
    [("user_version = 4", "format 4, newer"), ("application_id = 7", "another program's")],
)
def test_a_newer_or_foreign_database_is_refused_untouched(connect, uri, change, message):
    with connect() as queue:
        queue.add_job("job")
    execute(uri, f"PRAGMA {change}")
    before = Path(uri).read_bytes()
    with pytest.raises(StoreError, match=message):
        connect()
    assert Path(uri).read_bytes() == before


def test_a_file_that_is_no_database_is_refused_untouched(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("my notes\n" * 50)
    with pytest.raises(StoreError, match="not a database"):
        callq.JobQueue("q", notes)
    assert notes.read_text() == "my notes\n" * 50


def test_a_full_disk_is_a_clear_error_that_loses_nothing(connect, run, uri):
    producer = run(
        """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, resource.RLIM_INFINITY))
        try:
            for count in range(1000):
                queue.add_job(bytes(10_000))
        except callq.jobs.StoreFull as error:
            print(count, error, sep="\\n")
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        print(queue.add_job("there is room again"))
        """
    )
    added = int(producer.hear())
    assert "disk is full" in producer.hear()
    assert producer.hear()
    queue = connect()
    assert len(queue.jobs()) == queue.count() == added + 1 > 1
    assert execute(uri, "PRAGMA integrity_check") == [("ok",)]


def test_a_fork_loses_no_write_when_its_parent_closes_the_file(connect, run):
    program = run(
        """
        queue.add_job("parent")
        reading, writing = os.pipe()
        if os.fork() == 0:
            queue.add_job("fork, early")
            os.write(writing, b"!")
            input()
            queue.add_job("fork, late")
            os._exit(0)
        os.read(reading, 1)
        queue.close()
        print("closed")
        os.wait()
        """
    )
    assert program.hear() == "closed"
    program.tell()
    assert program.process.wait() == 0
    assert connect().count() == 3


def test_closing_one_queue_does_not_drop_the_locks_of_another(connect, run):
    holder = connect(lease=0.1)
    holder.add_job("job")
    holder.take()
    connect().close()
    assert run("print(queue.take(timeout=0.3))").hear() == "None"


def test_a_store_that_was_deleted_starts_afresh(connect, uri):
    connect().add_job("old")
    shutil.rmtree(Path(uri).parent)
    assert connect().count() == 0


def test_results_last_seven_days_and_then_leave_the_file(queue, connect, uri, monkeypatch):
    for key in queue.add_jobs([1, 2], keys="ab"):
        queue.take()
        queue.mark_done(key, "result")
    skip_ahead(monkeypatch, 7 * 24 * 3600 - 600)
    assert queue.future("a").result(30) == "result"
    skip_ahead(monkeypatch, 601)
    assert isinstance(queue.future("b").exception(30), ResultLost)
    connect()
    assert execute(uri, "SELECT * FROM results") == execute(uri, "SELECT * FROM payloads") == []


def test_the_back_off_doubles_up_to_five_minutes(connect, monkeypatch):
    queue, clock = connect(max_attempts=100), [time.time() // 1]
    monkeypatch.setattr(time, "time", lambda: clock[0])
    queue.add_job("job")
    queue.take()
    queue.mark_reset()
    assert queue.take()
    for pause in [0.5, 1, 2, 4, 8, 16, 32, 64, 128, 256, *[300] * 15]:
        queue.mark_reset()
        clock[0] += pause - 0.25
        assert queue.take() is None
        clock[0] += 0.25
        assert queue.take()
    assert len(queue.jobs("held")[0].errors) == 20


def test_a_subscription_lasts_as_long_as_its_subscriber(queue, run, monkeypatch):
    subscriber = run("news = queue.subscribe('news'); print('ready'); input()")
    assert subscriber.hear() == "ready"
    skip_ahead(monkeypatch, 100, "monotonic")
    assert queue.publish(1, "news") == 1
    subscriber.kill()
    skip_ahead(monkeypatch, 100, "monotonic")
    assert queue.publish(2, "news") == 0


def test_a_subscriber_that_falls_too_far_behind_is_told(queue, monkeypatch):
    monkeypatch.setattr(topics, "MAX_BACKLOG", 2)
    news = queue.subscribe("news")
    assert [queue.publish(n, "news") for n in range(3)] == [1, 1, 0]
    with pytest.raises(SubscriptionLost):
        news.get(0)


def test_no_step_of_a_job_reads_the_line_behind_it(queue):
    """Counts SQLite's instructions, which unlike time do not vary from run to run."""

    def instructions():
        steps = []
        queue._client.store._file._connection.set_progress_handler(lambda: steps.append(1), 1)
        queue.add_job("job")
        queue.mark_done(queue.take()[0])
        queue.stats(), queue.requeue(), queue.unstale_tasks()
        queue._client.store.run(ExtendLeases(1))
        return len(steps)

    queue.add_jobs(range(10))
    instructions()
    few = instructions()
    queue.add_jobs(range(5000))
    assert 0 < instructions() < few * 1.1


def test_commits_are_synced_as_macos_needs(queue):
    connection = queue._client.store._file._connection
    assert connection.execute("SELECT * FROM pragma_synchronous, pragma_fullfsync").fetchone() == (
        2,
        1,
    )


@pytest.mark.parametrize("clock", ["time", "monotonic"], ids=["set back", "reboot"])
def test_a_dead_holders_job_returns_whatever_the_clock(connect, run, clock):
    with connect() as queue:
        queue.add_job("job", key="key")
    source = f"""
        read = time.{clock}
        time.{clock} = lambda: read() + 3600
        queue.take()
        os._exit(0)
        """
    run(source, lease=0.2).process.wait()
    assert connect().take(timeout=20) == ("key", "job")


def test_a_message_is_stored_once_and_only_until_all_have_read_it(queue, uri):
    subscriptions = [queue.subscribe("news") for _ in range(10)]
    queue.publish(bytes(2_000_000), "news")
    for news in subscriptions:
        assert execute(uri, "SELECT count(*) FROM messages") == [(1,)]
        assert (news.get(20), news.get(0)) == (bytes(2_000_000), None)
    assert execute(uri, "SELECT count(*) FROM messages") == [(0,)]
