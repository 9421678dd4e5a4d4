"""Real parts for the tests of remote workers."""

import ctypes
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

from support import require, unavailable

from callq_backends.launchers import Launcher, Process

CALLQ = [sys.executable, "-P", "-m", "callq"]
PATIENCE = 60
# Short, but not so short that a busy machine misses it.
LIVENESS = 2


class Here(Launcher):
    """A user's own launcher, which starts all workers under one supervisor on this machine."""

    def place(self, worker):
        return 0

    def start(self, command):
        return Process(command.argv(), command.key)


@contextmanager
def running(argv, **options):
    with subprocess.Popen(argv, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def outcome(process):
    """Its exit code and its stderr, once it has exited by itself."""
    stderr = process.communicate(timeout=PATIENCE)[1]
    return process.returncode, stderr


def is_listening(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def hold_the_gil(seconds):
    return lambda: ctypes.PyDLL(None).sleep(seconds)


class Proxy:
    """Forwards a loopback port. It can be slow, can stall, and remembers what it carried."""

    def __init__(self, target_port, bytes_per_second=None, delay=0):
        self._delay = delay
        self._target, self._rate = ("127.0.0.1", target_port), bytes_per_second
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.carried = bytearray()
        self.accepted = 0
        self.to_queue, self.to_worker = threading.Event(), threading.Event()
        self.resume()
        self._sockets, self._threads = [self._listener], []
        self._start(self._accept)

    def stall(self):
        self.to_queue.clear()
        self.to_worker.clear()

    def resume(self):
        self.to_queue.set()
        self.to_worker.set()

    def _start(self, target, *args):
        self._threads.append(threading.Thread(target=target, args=args))
        self._threads[-1].start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                self.accepted += 1
                try:
                    far = socket.create_connection(self._target)
                except ConnectionRefusedError:
                    near.close()
                    continue
                self._sockets += [near, far]
                self._start(self._copy, near, far, self.to_queue)
                self._start(self._copy, far, near, self.to_worker)

    def _copy(self, source, target, flowing):
        with suppress(OSError):
            while (data := source.recv(1 << 14)) and flowing.wait():
                time.sleep(self._delay)
                self.carried += data
                target.sendall(data)
                if self._rate:
                    time.sleep(len(data) / self._rate)
        flowing.wait()
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.resume()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        for each in self._sockets:
            each.close()


class Host:
    """A network namespace and a host name, which last as long as one process."""

    def __init__(self, resources, name):
        argv = [require("unshare"), "--net", "--uts", "sh", "-c", "echo made; exec cat"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = resources.enter_context(running(argv, **pipes))
        if not holder.stdout.readline():
            unavailable("cannot make a network namespace, which takes root")
        self.pid = holder.pid
        self.prefix = [require("nsenter"), f"--target={self.pid}", "--net", "--uts"]
        self.run("hostname", name)
        self.run("ip", "link", "set", "lo", "up")

    def run(self, program, *arguments):
        subprocess.run([*self.prefix, require(program), *arguments], check=True)

    def drop(self, what=""):
        """Silently discard the packets that arrive from the other host, or some of them."""
        chain = f"type filter hook input priority 0; iifname wire {what} drop;"
        self.run("nft", f"table inet test {{ chain input {{ {chain} }}; }}")

    def heal(self):
        self.run("nft", "flush ruleset")

    @contextmanager
    def entered(self):
        """Move this thread there, and with it the threads and processes that it starts."""
        with ExitStack() as stack:
            for kind in ("net", "uts"):
                home = stack.enter_context(open(f"/proc/thread-self/ns/{kind}"))
                _enter(stack.enter_context(open(f"/proc/{self.pid}/ns/{kind}")))
                stack.callback(_enter, home)
            yield


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(os.strerror(ctypes.get_errno()))


def joined_hosts(resources):
    near, far = Host(resources, "near"), Host(resources, "far")
    near.run("ip", "link", "add", "wire", "type", "veth", "peer", "wire", "netns", str(far.pid))
    for host, address in ((near, "192.0.2.1"), (far, "192.0.2.2")):
        host.address = address
        host.run("ip", "address", "add", f"{address}/24", "dev", "wire")
        host.run("ip", "link", "set", "wire", "up")
    return near, far
