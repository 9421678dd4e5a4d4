"""What must not be copied is refused by name, wherever it is met."""

import multiprocessing
import selectors
import socket
from unittest import mock

import pytest
from support import run_script

import callq


@pytest.fixture(params=["connection", "selector", "socket", "file"])
def holder(request, tmp_path):
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs, selectors.SelectSelector() as selector, socket.socket() as end:
        selector.register(ours.fileno(), selectors.EVENT_READ)
        with open(tmp_path / "log", "w+") as file:
            found = {"connection": theirs, "selector": selector, "socket": end, "file": file}
            yield found[request.param]


def test_a_holder_of_a_descriptor_is_refused(make, holder):
    q = make(1)
    with open(__file__) as source:  # a file that is only read is copied, which hides no other
        assert q.submit(lambda file: file.read(3), source).result() == '"""'
    for future in q.submit(id, holder), q.submit(id, {"a": [holder]}), q.submit(lambda: holder):
        with pytest.raises(callq.SerializationError, match=r"holds a descriptor|socket"):
            future.result()
    with pytest.raises(callq.SerializationError):
        list(q.map(id, [holder]))


def test_a_connection_cannot_come_back_as_a_result(make):
    with pytest.raises(callq.SerializationError, match=r"the result.*Connection holds a desc"):
        make(1).submit(multiprocessing.Pipe).result()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [mock.Mock, mock.MagicMock, mock.AsyncMock, mock.NonCallableMock])
def test_the_error_names_a_mock(make, workers, kind):
    q, fake = make(workers), kind(name="Model")
    named = pytest.raises(callq.SerializationError, match=r"Mock name='Model'.* is a mock")
    for future in q.submit(id, [fake]), q.submit(lambda: fake), q.submit(kind, name="Model"):
        with named:
            future.result()
    with named:
        q.submit(id, q.resource(fake if callable(fake) else id, fake)).result()


def test_the_error_names_a_mock_among_a_scripts_globals(tmp_path):
    source = """
        from unittest import mock
        import callq

        def charge(): ...
        def work(): return charge()

        with callq.TaskQueue(1) as q:
            for options in {}, {"autospec": True}:
                with mock.patch("__main__.charge", **options):
                    print(q.submit(work).exception())
    """
    lines = run_script(tmp_path, source).stdout.splitlines()
    assert len(lines) == 2 and all("'charge'" in x and "is a mock" in x for x in lines)
