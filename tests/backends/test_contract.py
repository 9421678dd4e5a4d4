"""Every built-in local backend passes the suite that plugin authors import."""

from callq.testing import BackendContract


class TestSubprocess(BackendContract):
    backend = "subprocess"


class TestZmq(BackendContract):
    backend = "zmq"


class TestLoky(BackendContract):
    backend = "loky"


class TestThread(BackendContract):
    backend = "thread"


class TestInline(BackendContract):
    backend = "inline"
