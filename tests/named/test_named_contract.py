"""A named queue is a whole TaskQueue: it passes the backends' contract."""

import tempfile

import pytest

import callq
from callq.testing import BackendContract


@pytest.mark.slow
class TestNamed(BackendContract):
    backend = "subprocess"

    @pytest.fixture
    def make(self, gate, tmp_path, monkeypatch):
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        queues = []

        def make(workers=1, needs=None, ready=True, **options):
            if needs == "no interrupts":
                pytest.skip("needs a backend that cannot interrupt")
            queues.append(callq.TaskQueue(workers, name=f"pool {len(queues)}", **options))
            if ready:
                queues[-1].ready().result(60)
            return queues[-1]

        yield make
        gate.open()
        for queue in queues:
            queue.kill_workers()
            queue.shutdown()

    def test_killing_the_workers_ends_every_future(self, make, gate):
        """The workers are every client's, so they stay."""
        q = make()
        running, waiting = q.submit(gate.hold), q.submit(abs, 1)
        gate.wait_for()
        q.terminate_workers()
        assert isinstance(running.exception(), callq.TaskInterrupted)
        assert waiting.cancelled()

    @pytest.mark.skip("a named queue's workers are every client's, so it only stops its own tasks")
    def test_terminating_ends_even_native_code_by_sigterm(self):
        pass
