"""Real servers, consumers and network faults for the tests of job queues."""

import os
import select
import socket
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import contextmanager, suppress

import pytest
from support import free_port, require, slow, wait_until

from callq.jobs import payloads
from callq.jobs.operations import ReportProgress

CALLQ = [sys.executable, "-m", "callq"]


def on_stores(*kinds):
    """`make test` uses the first kind alone."""
    return pytest.mark.parametrize("uri", [kinds[0], *map(slow, kinds[1:])], indirect=True)


def report_progress(queue, value):
    """For the job that `queue` holds, as `callq work` does."""
    client = queue._client
    client.store.run(ReportProgress(queue.name, client.find(None).token, payloads.encode(value)))


class Service:
    """A server process on a fixed loopback port, so that it can be killed and started again."""

    def __init__(self, scheme, command, port, log, env=None):
        self.uri = f"{scheme}://127.0.0.1:{port}"
        self.port, self.log = port, log
        self._command, self.env = [*map(str, command), "--port", str(port)], env or {}
        self.start()

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self._command, stdout=log, stderr=log, env=clean_environment() | self.env
            )
        wait_until(self._is_listening)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _is_listening(self):
        assert self.process.poll() is None, self.log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.kill()


def clean_environment():
    return {name: value for name, value in os.environ.items() if not name.startswith("CALLQ_")}


def redis_server(folder, *options):
    durable = ["--appendonly", "yes", "--appendfsync", "always"]
    command = [require("redis-server"), "--bind", "127.0.0.1", "--dir", folder, "--save", ""]
    return Service("redis", [*command, *durable, *options], free_port(), folder / "redis.log")


def callq_server(folder, *options, store=None, env=None):
    command = [*CALLQ, "server", "--store", store or folder / "served.db", *options]
    return Service("http", command, free_port(), folder / "server.log", env)


class Program:
    """A script with `queue` opened for it, which reports by printing lines."""

    def __init__(self, source, name, uri, launcher=(), **options):
        opening = f"queue = callq.JobQueue({name!r}, {uri!r}, **{options!r})"
        script = (
            f"import ctypes, os, signal, sys, time, callq\n{opening}\n{textwrap.dedent(source)}"
        )
        self.process = subprocess.Popen(
            [*launcher, sys.executable, "-u", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def hear(self):
        return self.process.stdout.readline().strip()

    def is_silent_for(self, seconds):
        return not select.select([self.process.stdout], [], [], seconds)[0]

    def tell(self):
        print(file=self.process.stdin, flush=True)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *details):
        with self.process:
            self.process.kill()


@contextmanager
def holding_the_lock(path):
    """A process that is stopped while it has the lock of a SQLite store."""
    source = (
        "import fcntl, os, signal, sys; lock = open(sys.argv[1], 'r+');"
        "fcntl.lockf(lock, fcntl.LOCK_EX, 1, 0); os.kill(os.getpid(), signal.SIGSTOP)"
    )
    with subprocess.Popen([sys.executable, "-c", source, f"{path}-lock"]) as holder:
        try:
            os.waitid(os.P_PID, holder.pid, os.WSTOPPED)
            yield holder
        finally:
            holder.kill()


class Proxy:
    """A TCP relay in front of a service, which can be slow, stall or lose one reply.

    `carried` is what it has passed on, in both directions.
    """

    def __init__(self, service):
        self._target = ("127.0.0.1", service.port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.uri = service.uri.replace(str(service.port), str(self._listener.getsockname()[1]))
        self.flowing = threading.Event()
        self.flowing.set()
        self.bytes_per_second = None
        self.lose_reply_to = None
        self.replies_lost = 0
        self.stall_at = None
        self.carried = []
        self._stopped = False
        self._peers, self._doomed = {}, set()
        self._thread = threading.Thread(target=self._relay)
        self._thread.start()

    def _relay(self):
        while not self._stopped:
            ready = select.select([self._listener, *self._peers], [], [], 0.02)[0]
            self.flowing.wait()
            for source in ready:
                if source is self._listener:
                    client, server = source.accept()[0], socket.create_connection(self._target)
                    self._peers |= {client: server, server: client}
                elif source in self._peers and not self._pass_on(source):
                    self._hang_up(source)

    def _pass_on(self, source):
        with suppress(ConnectionError):
            data = source.recv(1 << 20)
            if source in self._doomed and not data.startswith(b"-NOSCRIPT"):
                self.replies_lost += 1
                return False
            if self.lose_reply_to and self.lose_reply_to in data:
                self.lose_reply_to = None
                self._doomed.add(self._peers[source])
            if self.stall_at and self.stall_at in data:
                self.flowing.clear()
                self.flowing.wait()
            self.carried.append(data[:1000])
            self._peers[source].sendall(data)
            if self.bytes_per_second:
                time.sleep(len(data) / self.bytes_per_second)
            return bool(data)

    def _hang_up(self, source):
        peer = self._peers.pop(source)
        self._peers.pop(peer).close()
        peer.close()

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self._stopped, self.stall_at = True, None
        self.flowing.set()
        self._thread.join()
        for each in [self._listener, *self._peers]:
            each.close()
