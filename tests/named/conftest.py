"""A project whose clients are real processes, each steered through its stdin."""

import json
import os
import subprocess
import sys
import textwrap
from contextlib import suppress

import psutil
import pytest
from support import free_port, slow, wait_until

import callq
from callq.cli import main

LIBRARY = """
import logging, os, pathlib, time
import callq

CODE = "old"

def note(what):
    with open("notes", "a") as file:
        print(what, file=file)

class Model:
    def __init__(self, name, tags=()):
        note(f"built {name}")
        self.name = name
    def version(self):
        return self.name
    def sizes(self, items):
        return [len(items)] * len(items)

def hold(name="task"):
    pathlib.Path(name).touch()
    while not os.path.exists("open"):
        time.sleep(0.005)

def keep(name, value):
    setattr(callq.current().state, name, value)

def kept(name):
    return getattr(callq.current().state, name)

def code():
    import helper
    return CODE, helper.CODE

def speak(word):
    print(word)
    os.write(2, f"{word}\\n".encode())
    logging.getLogger("lib").warning("log %s", word)
"""

CLIENT = """
import json, logging, os, sys, time
import callq, lib
logging.basicConfig(stream=sys.stderr, format="%(message)s")
{}
def _serve():
    answers = open(int(sys.stdin.readline()), "w", buffering=1)
    for line in sys.stdin:
        *statements, last = json.loads(line).split("; ")
        try:
            exec("\\n".join(statements), globals())
            value = eval(last, globals())
        except Exception as error:
            value = f"{{type(error).__name__}}: {{error}}"
        print(json.dumps(value, default=repr), file=answers)
_serve()
"""


class Client:
    def __init__(self, project, script, arguments):
        reading, writing = os.pipe()
        self._log = project.path / f"client{len(project.clients)}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*project.prefix, sys.executable, "-u", script, *arguments],
                cwd=project.path,
                env=project.env,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[writing],
                text=True,
            )
        print(writing, file=self.process.stdin, flush=True)
        os.close(writing)
        self.answers = open(reading)  # noqa: SIM115

    @property
    def output(self):
        return self._log.read_text()

    def send(self, code):
        """Statements and then an expression, with "; " between them."""
        print(json.dumps(code), file=self.process.stdin, flush=True)

    def receive(self):
        line = self.answers.readline()
        assert line, self.output
        return json.loads(line)

    def __call__(self, code):
        self.send(code)
        return self.receive()

    def pids(self):
        return self("q.ready().result(); [worker.pid for worker in q.status().workers]")

    def pool(self):
        return psutil.Process(self.pids()[0]).parent()

    def end(self):
        self.process.stdin.close()
        assert self.process.wait(60) == 0, self.output


class Service:
    """`callq pool`, once it serves or has exited."""

    def __init__(self, project, arguments, wait):
        self._log = project.path / f"service{len(project.services)}.log"
        with self._log.open("w") as log:
            argv = [*project.prefix, sys.executable, "-P", "-m", "callq", "pool", *arguments]
            options = {"cwd": project.path, "env": project.env, "stdout": log, "stderr": log}
            self.process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, **options)
        project.services.append(self)
        wait_until(lambda: not wait or "serving" in self.output or self.process.poll() is not None)

    @property
    def output(self):
        return self._log.read_text()

    def outcome(self):
        return self.process.wait(60), self.output

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0, self.output

    def kill(self):
        self.process.kill()
        self.process.wait()


class Way:
    """How clients reach a service: over "unix" or "tcp"."""

    def __init__(self, project, kind):
        self.address, self.key_file = str(project.path / "pool.sock"), None
        if kind == "tcp":
            self.address = f"tcp://127.0.0.1:{free_port()}"
            self.key_file = str(project.path / f"{os.urandom(4).hex()}.key")
            assert main(["keygen", self.key_file]) == 0

    @property
    def options(self):
        return ["--key-file", self.key_file] if self.key_file else []

    def source(self, more=""):
        return f"q = callq.connect({self.address!r}, key_file={self.key_file!r}{more})\n"

    def connect(self, **options):
        return callq.connect(self.address, key_file=self.key_file, **options)


class Project:
    def __init__(self, path):
        self.path, self.temporary, self.clients = path / "project", path / "tmp", []
        self.services = []
        self.prefix = []  # of each client's and service's command
        self.path.mkdir()
        self.temporary.mkdir()
        self.env = os.environ | {"TMPDIR": str(self.temporary), "PYTHONDONTWRITEBYTECODE": "1"}
        self.write("lib.py", LIBRARY)
        self.write("helper.py", 'CODE = "old"')

    def write(self, name, text):
        (self.path / name).write_text(textwrap.dedent(text))

    def client(self, source='q = callq.TaskQueue(1, name="pool")', *arguments, script="app.py"):
        text = CLIENT.format(textwrap.dedent(source))
        if not (self.path / script).exists() or (self.path / script).read_text() != text:
            self.write(script, text)
        self.clients.append(Client(self, script, arguments))
        return self.clients[-1]

    def way(self, kind):
        return Way(self, kind)

    def serve(self, way, source=None, *more, file="service.py", wait=True):
        """With no source, it serves the file as it is."""
        if source is not None:
            self.write(file.partition(":")[0], f"import callq, lib\n{textwrap.dedent(source)}")
        return Service(self, [file, "--listen", way.address, *way.options, *more], wait)

    def has(self, name):
        return (self.path / name).exists()

    def notes(self):
        return (self.path / "notes").read_text().splitlines()

    def processes(self):
        """Every process that was started for this project."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TMPDIR") == str(self.temporary):
                    found.append(process)
        return found

    def pools(self):
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                found += [process] * ("callq.named.server" in " ".join(process.cmdline()))
        return found


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    for process in project.processes():
        with suppress(psutil.Error):
            process.kill()
    for service in project.services:
        service.kill()
    for client in project.clients:
        with suppress(BrokenPipeError):
            client.process.stdin.close()
        client.answers.close()
        client.process.wait()


@pytest.fixture(params=["unix", slow("tcp")])
def way(project, request):
    return project.way(request.param)
