"""Real web servers on loopback, for the tests of the example apps and of callq.web."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing, contextmanager, suppress

import httpx
import psutil
from support import free_port, is_gone, wait_until


class Server:
    def __init__(self, process, port, folder):
        self.process, self.port, self.folder = process, port, folder
        self.url = f"http://127.0.0.1:{port}"
        # No connection is kept, since the server may close an idle one just as it is reused.
        limits = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(base_url=self.url, timeout=100, limits=limits, trust_env=False)

    @property
    def log(self):
        return (self.folder / "server.log").read_text()

    def is_listening(self):
        assert self.process.poll() is None, self.log
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def wait_for_file(self, name):
        wait_until((self.folder / name).exists, timeout=60)

    def descendants(self):
        return [child.pid for child in psutil.Process(self.process.pid).children(recursive=True)]

    def press_ctrl_c(self):
        """As a terminal does it. Returns once the server and all that it started have ended."""
        descendants = self.descendants()
        os.killpg(self.process.pid, signal.SIGINT)
        self.process.wait(60)
        wait_until(lambda: all(map(is_gone, descendants)))


@contextmanager
def serve(folder, *command, env=None):
    """Run `python -m COMMAND --port N` in `folder`. The block's end must leave no process."""
    port = free_port()
    with (folder / "server.log").open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *map(str, command), "--port", str(port)],
            cwd=folder,
            env=os.environ | (env or {}),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    server = Server(process, port, folder)
    try:
        wait_until(server.is_listening, timeout=100)
        yield server
        if process.poll() is None:
            server.press_ctrl_c()
    finally:
        print(server.log)
        server.http.close()
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def send_only(server, method, path, body=None):
    """Send a request and read nothing. Closing the returned connection is the client leaving."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    content = None if body is None else json.dumps(body)
    connection.request(method, path, content, {"Content-Type": "application/json"})
    return closing(connection)


def assert_one_readable_column(page):
    """In a phone on its side, and in a tablet."""
    measure = """[...document.images].map(image => {
        const box = image.getBoundingClientRect(), card = image.closest(".card-body");
        return [box.left, box.width, card.scrollHeight - card.clientHeight];
    })"""
    for width, height in (667, 375), (768, 1024):
        page.set_viewport_size({"width": width, "height": height})
        lefts, widths, hidden = zip(*page.evaluate(measure), strict=True)
        assert len(set(lefts)) == 1 < len(lefts) and min(widths) > 240 and max(hidden) <= 1
