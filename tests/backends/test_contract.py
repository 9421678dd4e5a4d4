"""Every built-in local backend passes the suite that plugin authors import."""

from functools import partial

import pytest

from callq import TaskQueue
from callq.testing import BackendContract
from callq.testing.contract import base


class TestSubprocess(BackendContract):
    backend = "subprocess"


class TestZmq(BackendContract):
    backend = "zmq"


@pytest.mark.slow
class TestLoky(BackendContract):
    backend = "loky"


class TestThread(BackendContract):
    backend = "thread"


class TestInline(BackendContract):
    backend = "inline"


class Preloading(BackendContract):
    @pytest.fixture(autouse=True)
    def preload(self, monkeypatch):
        monkeypatch.setattr(base, "TaskQueue", partial(TaskQueue, preload=["numpy.random"]))


@pytest.mark.slow
class TestSubprocessWithPreload(Preloading):
    backend = "subprocess"


@pytest.mark.slow
class TestZmqWithPreload(Preloading):
    backend = "zmq"
