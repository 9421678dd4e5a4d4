import pytest

import callq
from callq.testing.tasks import Gate


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()


@pytest.fixture
def make():
    """Makes queues, and stops them after the test."""
    queues = []

    def make(workers=1, **options):
        queues.append(callq.TaskQueue(workers, **options))
        return queues[-1]

    yield make
    for queue in queues:
        queue.kill_workers()
        queue.shutdown()


@pytest.fixture(params=["subprocess", "zmq", "loky"])
def backend(request):
    return request.param
