"""Where a queue is, and what it makes of the arguments that people give it."""

import math
import sys

import pytest
from support import free_port, run_script

import callq
from callq.jobs import StoreError, StoreUnavailable


@pytest.fixture
def uri(tmp_path):
    return str(tmp_path / "jobs.db")


def test_programs_in_different_folders_meet_in_the_default_file(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    run_script(tmp_path / "elsewhere", "import callq; callq.JobQueue(name='q').add_job('hello')")
    with callq.JobQueue(name="q") as queue, queue.pop() as job:
        assert job == "hello"
        assert repr(queue) == f"JobQueue(name='q', uri='{tmp_path}/data/callq/jobs.db')"


def test_each_way_to_name_a_file_reaches_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CALLQ_URI", "new/my jobs?.db\r\n")
    file = tmp_path / "new" / "my jobs?.db"
    (tmp_path / "alias").symlink_to(file)
    names = [None, file, "~/new/my jobs?.db", f"SQLite:///{file}", "alias"]
    for count, name in enumerate(names, 1):
        with callq.JobQueue("q", name) as queue:
            queue.add_job(count)
            assert queue.count() == count


def test_a_uri_works_as_typed_and_its_secret_is_not_shown(remote, name):
    typed = f" {remote.uri.upper().replace('://', '://default:hunter2@')}/\n"
    with callq.JobQueue(name, typed) as queue:
        assert repr(queue) == f"JobQueue(name='{name}', uri='{remote.uri}')"


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("postgres://localhost", "not postgres://"),
        ("localhost:9000", "write http://localhost:9000"),
        (":memory:", "needs a file"),
        ("http://", "bad host or port"),
        ("http://user:hunter2@localhost:port", "bad host or port"),
        ("http://a b:1", "bad host or port"),
        ("redis://a..b:1", "bad host or port"),
        (".", "it is a folder"),
    ],
)
@pytest.mark.parametrize("token", [None, "given"])
def test_a_bad_uri_is_explained(uri, message, token):
    with pytest.raises(StoreError, match=message) as raised:
        callq.JobQueue("q", uri, token=token)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("scheme", ["http", "redis"])
def test_an_absent_server_is_named(scheme):
    pytest.importorskip(scheme)
    uri = f"{scheme}://127.0.0.1:{free_port()}"
    with pytest.raises(StoreUnavailable, match=f"cannot reach {uri}"):
        callq.JobQueue("q", uri, reconnect=0.05)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    monkeypatch.delitem(sys.modules, "callq.jobs.stores.redis.connection", raising=False)
    with pytest.raises(callq.MissingExtra, match=r"callq\[redis\]"):
        callq.JobQueue("q", f"redis://127.0.0.1:{free_port()}")


@pytest.mark.parametrize(
    "option", [{"name": ""}, {"name": 5}, {"lease": 0}, {"lease": math.nan}, {"max_attempts": 0}]
)
def test_a_bad_setting_is_named(connect, option):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(option))} "):
        connect(**option)


@pytest.mark.parametrize(
    "option",
    [
        *({"key": key} for key in ("", "*", "a\0", "\udc80", "k" * 1001, 1.5)),
        *({"priority": priority} for priority in (0.5, 2**60, "high")),
        *({"delay": delay} for delay in (-1, math.inf, "soon")),
    ],
)
def test_a_bad_option_is_named_and_adds_nothing(queue, option):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(option))} "):
        queue.add_job("job", **option)
    assert queue.count() == 0


def test_a_bulk_add_refuses_one_job_or_the_wrong_number_of_keys(queue):
    with pytest.raises(TypeError, match="not one dict"):
        queue.add_jobs({"seed": 1})
    with pytest.raises(ValueError, match="2 values but 1 keys"):
        queue.add_jobs([1, 2], keys=["a"])


def test_every_error_is_a_callq_error():
    exported = [getattr(callq.jobs, name) for name in callq.jobs.__all__]
    errors = [each for each in exported if issubclass(each, Exception)]
    assert len(errors) == 10 and all(issubclass(each, callq.CallqError) for each in errors)
