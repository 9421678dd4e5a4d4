"""Two app machines, a pool and two worker machines, each a network namespace."""

import subprocess
from contextlib import ExitStack

import pytest
from remote.rig import CALLQ, Host, running
from support import wait_until

LIVENESS = 3
HUB = "192.0.2.1"

MODELS = """
import socket

class Model:
    def __init__(self, version):
        self.version = version
    def answer(self, request):
        return request, self.version, socket.gethostname()
"""

POOL = """
import models
from callq_backends.zmq import ZmqBackend
q = callq.TaskQueue(2, backend=ZmqBackend("tcp://*:5601", key_file={!r}, liveness={}))
model = q.resource(models.Model, 0)
"""

# Each request notes the last swap that had ended, on any machine, before it was made.
APP = """
import itertools, pathlib, socket, threading
import models
model = q.resource(models.Model, 0)
wrong, served, lost = [], set(), []

def last_swap():
    return max((int(path.suffix[1:]) for path in pathlib.Path().glob("swapped.*")), default=0)

def swap(version):
    while q.swap(model, models.Model, version).exception():  # a worker that is lost undoes it
        pass
    pathlib.Path(f"swapped.{version}").touch()

def ask(thread):
    for number in itertools.count():
        least, requests = last_swap(), [(socket.gethostname(), thread, number, n) for n in range(4)]
        for request, future in [(x, q.submit(model.answer, x)) for x in requests]:
            error = future.exception()
            if isinstance(error, callq.WorkerCrashed | callq.WorkerStartError):
                lost.append(error)
            elif error or future.result()[0] != request or future.result()[1] < least:
                wrong.append((request, least, error or future.result()))
            else:
                served.add(future.result()[1:])
        time.sleep(0.02)

for thread in range(2):
    threading.Thread(target=ask, args=[thread], daemon=True).start()
"""


class Network:
    """Every machine has a link to the pool's."""

    def __init__(self, resources, *names):
        hub = self.pool = Host(resources, "pool")
        hub.run("ip", "link", "add", "switch", "type", "bridge")
        hub.run("ip", "address", "add", f"{HUB}/24", "dev", "switch")
        hub.run("ip", "link", "set", "switch", "up")
        self.hosts = {name: Host(resources, name) for name in names}
        for number, (name, host) in enumerate(self.hosts.items(), 2):
            hub.run(
                "ip", "link", "add", name, "type", "veth", "peer", "wire", "netns", f"{host.pid}"
            )
            hub.run("ip", "link", "set", name, "master", "switch", "up")
            host.run("ip", "address", "add", f"192.0.2.{number}/24", "dev", "wire")
            host.run("ip", "link", "set", "wire", "up")

    def cut(self, name):
        self.pool.run("ip", "link", "set", name, "nomaster")

    def heal(self, name):
        self.pool.run("ip", "link", "set", name, "master", "switch")


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_no_request_gets_anothers_answer_or_an_old_version(project):
    def start_pool():
        project.prefix = network.pool.prefix
        source = POOL.format(way.key_file, LIVENESS)
        return project.serve(way, source, "--liveness", str(LIVENESS))

    def start_worker(name):
        argv = [*CALLQ, "worker", f"tcp://{HUB}:5601", *way.options, "--reconnect"]
        options = {"cwd": project.path, "env": project.env, "stderr": subprocess.DEVNULL}
        return resources.enter_context(running([*network.hosts[name].prefix, *argv], **options))

    def start_app(name):
        project.prefix = network.hosts[name].prefix
        return project.client(way.source() + APP)

    def expect(apps, version, *machines):
        """From now on, each app is served that version by each machine."""
        wanted = {(version, machine) for machine in machines}
        for app in apps:
            app("served.clear()")
        for app in apps:
            wait_until(lambda app=app: app(f"bool(wrong) or {wanted} <= served.copy()"), 90)
            assert app("wrong") == []

    project.write("models.py", MODELS)
    way = project.way("tcp")
    way.address = f"tcp://{HUB}:5600"
    with ExitStack() as resources:
        network = Network(resources, "app1", "app2", "gpu1", "gpu2")
        pool, _, doomed = start_pool(), start_worker("gpu1"), start_worker("gpu2")
        apps = first, second = start_app("app1"), start_app("app2")
        expect(apps, 0, "gpu1", "gpu2")

        network.cut("gpu1")  # it misses the swap, and comes back with its old worker alive or not
        assert first("swap(1)") is None
        expect(apps, 1, "gpu2")
        network.heal("gpu1")
        expect(apps, 1, "gpu1", "gpu2")

        network.cut("app2")  # it misses a swap, during which a worker's machine dies
        first.send("swap(2)")
        doomed.kill()
        assert first.receive() is None
        wait_until(lambda: f"{way.address} has stopped, or cannot be reached" in second.output)
        expect([first], 2, "gpu1")
        network.heal("app2")
        start_worker("gpu2")
        expect(apps, 2, "gpu1", "gpu2")

        first.process.kill()  # so the next pool has the swap only from the app that had missed it
        pool.kill()
        pool = start_pool()
        expect([second], 2, "gpu1", "gpu2")
        expect([second, start_app("app1")], 2, "gpu1", "gpu2")
        assert second("len(lost)") > 0
        pool.stop()
        assert second("wrong") == []
