"""Real gunicorn and uvicorn, each with three web processes."""

import itertools
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from support import ROOT, free_port, is_gone, require, unavailable, wait_until

pytestmark = pytest.mark.slow

COMMON = """
import os
import callq, lib

q = callq.TaskQueue(2, name="web")
model = q.resource(lib.Model, "small")

def describe(model):
    return {"model": model.version(), "code": lib.CODE, "pool": os.getppid(), "user": os.getuid()}

def ask():
    return q.submit(describe, model).result() | {"web": os.getpid(), "web code": lib.CODE}

def swap():
    return {"swapped": q.swap(model, lib.Model, "large").result()}
"""
APPS = {
    "gunicorn": "import flask\napp = flask.Flask(__name__)\n",
    "uwsgi": "import flask\napp = flask.Flask(__name__)\n",
    "uvicorn": "import fastapi\napp = fastapi.FastAPI()\n",
}


class Site:
    def __init__(self, project, server, *options, prefix=(), source=COMMON):
        routes = 'app.get("/")(ask)\napp.get("/swap")(swap)\n'
        project.write("web.py", source + APPS[server] + routes)
        self.url, self.log = f"http://127.0.0.1:{(port := free_port())}", project.path / "log"
        place = ["--bind", f"127.0.0.1:{port}"] if server == "gunicorn" else ["--port", str(port)]
        command = [
            *prefix,
            sys.executable,
            "-m",
            server,
            "--workers",
            "3",
            *place,
            *options,
            "web:app",
        ]
        if server == "uwsgi":
            program = shutil.which("uwsgi", path=Path(sys.executable).parent) or require("uwsgi")
            place = ["--http-socket", f"127.0.0.1:{port}", "--home", sys.prefix, "--die-on-term"]
            command = [program, "--master", "--workers", "3", *place, *options, "-w", "web:app"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=project.path, env=project.env, stdout=log, stderr=log
            )
        wait_until(self._is_up, timeout=100)

    def _is_up(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return self.get()
        except httpx.ConnectError:
            return False

    def get(self, path="/"):
        response = httpx.get(self.url + path, timeout=100, trust_env=False, verify=False)
        assert response.status_code == 200, self.log.read_text()
        return response.json()

    def hear_from(self, count, wanted=lambda answer: True):
        """Under load, until that many web processes have given a wanted answer. Returns all."""
        answers = []

        def has_enough():
            answers.extend(threads.map(lambda _: self.get(), range(6)))
            return len({each["web"] for each in answers if wanted(each)}) >= count

        with ThreadPoolExecutor(6) as threads:
            wait_until(has_enough, timeout=100)
        return answers


@pytest.fixture
def serve(project):
    sites = []
    yield lambda *command, **more: sites.append(Site(project, *command, **more)) or sites[-1]
    for site in sites:
        site.process.terminate()
        site.process.wait(60)
        assert "Traceback" not in site.log.read_text()


def values(answers, key):
    return {answer[key] for answer in answers}


@pytest.mark.parametrize(
    "command",
    [
        "gunicorn",
        "gunicorn --preload",
        "uvicorn",
        "uwsgi",
        "uwsgi --lazy-apps",
        "uwsgi --threads 4",
        "gunicorn --preload --threads 4",
        "gunicorn -k gevent",
        "gunicorn -k gevent --preload -c patch.py",
    ],
)
def test_web_processes_share_one_model_and_one_swap(project, serve, command):
    project.write("patch.py", "import gevent.monkey; gevent.monkey.patch_all()")
    site = serve(*command.split())
    before = site.hear_from(3)
    site.get("/swap")
    os.kill(before[0]["web"], signal.SIGTERM)  # the server replaces it
    wait_until(lambda: is_gone(before[0]["web"]))  # uvicorn drops what it accepts as it stops
    after = site.hear_from(1, lambda answer: answer["web"] not in values(before, "web"))
    assert (values(before, "model"), values(after, "model")) == ({"small"}, {"large"})
    assert len(values(before + after, "pool")) == 1
    assert sorted(project.notes()) == ["built large"] * 2 + ["built small"] * 2
    site.process.terminate()
    wait_until(lambda: not project.processes(), timeout=60)
    assert list(project.temporary.glob("callq*")) == []


@pytest.mark.parametrize("options", [[], ["--threads", "4"]])
@pytest.mark.parametrize("backend", ["subprocess", "loky"])
def test_under_uwsgi_each_web_process_has_its_own_queue_with_no_name(serve, options, backend):
    source = COMMON.replace('2, name="web"', f"1, backend={backend!r}")
    site = serve("uwsgi", *options, source=source)
    answers = site.hear_from(3)
    assert all((each["pool"], each["model"]) == (each["web"], "small") for each in answers)


@pytest.mark.parametrize(
    "command", ["gunicorn --preload", "gunicorn -k gevent --preload -c patch.py", "uwsgi"]
)
def test_web_processes_share_a_service(project, serve, way, command):
    project.write("patch.py", "import gevent.monkey; gevent.monkey.patch_all()")
    service = project.serve(way, "q = callq.TaskQueue(1)")
    source = COMMON.replace('q = callq.TaskQueue(2, name="web")', way.source())
    site = serve(*command.split(), source=source)
    before = site.hear_from(3)
    site.get("/swap")
    after = site.hear_from(3)
    assert (values(before, "model"), values(after, "model")) == ({"small"}, {"large"})
    assert values(before + after, "pool") == {service.process.pid}
    assert project.notes() == ["built small", "built large"]


def test_under_uwsgi_the_model_can_be_loaded_before_any_request(project, serve):
    hook = "from uwsgidecorators import postfork\npostfork(q.ready)\n"
    serve("uwsgi", source=COMMON + hook + "def ask(): return {'used': False}\n")
    wait_until(lambda: project.has("notes") and project.notes() == ["built small"] * 2)


def test_under_uwsgi_a_named_queue_that_the_master_has_used_serves_its_forks(project, serve):
    used = "if 'uwsgi' in __import__('sys').modules: q.ready().result()\n"  # so not in a worker
    answers = serve("uwsgi", source=COMMON + used).hear_from(3)
    assert (len(values(answers, "pool")), project.notes()) == (1, ["built small"] * 2)


def test_under_uwsgi_a_queue_with_no_name_that_the_master_has_used_is_refused(serve):
    source = COMMON.replace('2, name="web"', "1") + textwrap.dedent("""
        q.ready().result()
        def ask():
            try:
                q.submit(abs, 1).result(60)
            except callq.CallqError as error:
                return {"error": str(error)}
    """)
    assert "belongs to the parent process" in serve("uwsgi", source=source).get()["error"]


def test_a_reload_under_load_fails_no_request_and_brings_the_new_code(project, serve):
    site = serve("gunicorn")
    (old_pool,) = values(site.hear_from(3), "pool")
    project.write("lib.py", (project.path / "lib.py").read_text().replace('"old"', '"new"'))
    site.process.send_signal(signal.SIGHUP)
    answers = site.hear_from(3, lambda answer: answer["web code"] == "new")
    assert all(answer["code"] == answer["web code"] for answer in answers)
    assert len(values(answers, "pool") - {old_pool}) == 1
    wait_until(lambda: old_pool not in [process.pid for process in project.processes()])


def test_a_reload_brings_a_setting_that_has_changed(project, serve):
    library = (project.path / "lib.py").read_text()
    project.write("lib.py", library.replace('"old"', 'os.environ["RELEASE"]'))
    project.write("gunicorn.conf.py", 'raw_env = ["RELEASE=old"]')
    (site := serve("gunicorn")).hear_from(3)
    project.write("gunicorn.conf.py", 'raw_env = ["RELEASE=newer"]')
    site.process.send_signal(signal.SIGHUP)
    answers = site.hear_from(3, lambda answer: answer["web code"] == "newer")
    assert all(answer["code"] == answer["web code"] for answer in answers)
    assert len(values(answers, "pool")) <= 2


def test_a_server_that_is_stopped_and_started_begins_afresh(serve):
    (old := serve("gunicorn")).get("/swap")
    old.process.terminate()
    old.process.wait(60)
    assert serve("gunicorn").get()["model"] == "small"


@pytest.mark.parametrize("options", [[], ["--preload"], ["--workers", "1"]])
def test_a_swap_outlasts_recycled_web_processes(project, serve, options):
    site = serve("gunicorn", "--max-requests", "3", *options)
    site.get("/swap")
    answers = site.hear_from(8)
    assert (values(answers, "model"), len(values(answers, "pool"))) == ({"large"}, 1)


def test_an_upgrade_by_usr2_brings_the_new_code_beside_the_old(project, serve):
    project.env["PYTHONSAFEPATH"] = "1"  # or the new master's own folder would hide `http`
    site = serve("gunicorn", "--preload")
    site.hear_from(1)
    project.write("lib.py", (project.path / "lib.py").read_text().replace('"old"', '"new"'))
    site.process.send_signal(signal.SIGUSR2)
    answers = site.hear_from(1, lambda answer: answer["web code"] == "new")
    assert all(answer["code"] == answer["web code"] for answer in answers)


def test_patching_by_gevent_after_the_import_is_refused_and_does_not_hang(project):
    source = """
        q = callq.TaskQueue(1, name="pool")
        if pid := os.fork():
            os._exit(os.waitpid(pid, 0)[1])
        import gevent.monkey
        gevent.monkey.patch_all()
    """
    client = project.client(source)
    for use in ("q.submit(abs, 1)", "q.status()"):
        assert client(use).startswith("CallqError: gevent patched this process after")


def reachable_by_all(stash):
    """A command's prefix: in a mount namespace, other users can pass through to this Python."""
    needed = {Path(sys.base_prefix), Path(sys.prefix), ROOT, *map(Path, filter(None, sys.path))}
    closed = {}
    for path in (path.resolve() for path in needed if path.is_dir()):
        for parent, child in itertools.pairwise([*reversed(path.parents), path]):
            if not parent.stat().st_mode & 1:
                closed.setdefault(parent, set()).add(child.name)
    lines = []
    for number, (parent, names) in enumerate(sorted(closed.items())):
        (kept := stash / f"kept{number}").mkdir()
        lines += [["mount", "--rbind", parent, kept], ["mount", "-t", "tmpfs", "none", parent]]
        for name in names:
            lines += [["mkdir", parent / name], ["mount", "--rbind", kept / name, parent / name]]
    script = "".join(f"{shlex.join(map(str, line))}; " for line in lines) + 'exec "$@"'
    return [require("unshare"), "--mount", "sh", "-ec", script, "-"]


class TestAnotherUser:
    @pytest.fixture
    def tmp_path(self):
        with tempfile.TemporaryDirectory() as folder:
            os.chmod(folder, 0o755)
            yield Path(folder)

    @pytest.mark.parametrize("options", [[], ["--preload"]])
    def test_tasks_run_as_the_user_that_gunicorn_changes_to(self, project, serve, options):
        if os.geteuid():
            unavailable("only root can change its user")
        project.write("notes", "")
        for path in (project.temporary, project.path / "notes"):
            path.chmod(0o777)
        prefix = reachable_by_all(project.path.parent)
        site = serve("gunicorn", "--user", "65534", *options, prefix=prefix)
        site.get("/swap")
        answers = site.hear_from(3)
        assert (values(answers, "user"), values(answers, "model")) == ({65534}, {"large"})
        assert len(values(answers, "pool")) == 1
