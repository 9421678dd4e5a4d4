"""A named or a connected queue is a whole TaskQueue: it passes the backends' contract."""

import tempfile

import cloudpickle
import pytest

import callq
from callq.testing import BackendContract


class SharedContract(BackendContract):
    backend = "subprocess"

    @pytest.fixture
    def make(self, gate, new_queue):
        queues = []

        def make(workers=1, needs=None, ready=True, **options):
            if needs == "no interrupts":
                pytest.skip("needs a backend that cannot interrupt")
            queues.append(new_queue(len(queues), workers, options))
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


@pytest.mark.slow
class TestNamed(SharedContract):
    @pytest.fixture
    def new_queue(self, tmp_path, monkeypatch):
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        return lambda n, workers, options: callq.TaskQueue(workers, name=f"pool {n}", **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["unix", "tcp"])
class TestConnected(SharedContract):
    @pytest.fixture(autouse=True)
    def new_queue(self, project, kind):
        def new_queue(number, workers, options):
            way = project.way(kind)
            way.address += str(number) * (kind == "unix")
            made = f"callq.TaskQueue({workers}, **pickle.loads({cloudpickle.dumps(options)!r}))"
            project.serve(way, f"import pickle\nq = {made}", file=f"service{number}.py")
            return way.connect()

        return new_queue
