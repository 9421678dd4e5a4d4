"""callq works as users install it, and other distributions can plug into it."""

import os
import site
import subprocess
import sys
import textwrap
import venv
import zipfile

import pytest
from support import ROOT, require, run_script

pytestmark = pytest.mark.slow


def run(*command, cwd, check=True, env=None):
    env = os.environ | (env or {})
    finished = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert not check or finished.returncode == 0, finished.stdout + finished.stderr
    return finished


def pip(*arguments, cwd):
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--quiet"]
    run(sys.executable, "-m", "pip", *arguments, *offline, cwd=cwd)


def run_demo_from(source, tmp_path):
    """In a new environment that sees this one's packages, but not its editable callq."""
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "others.pth").write_text("\n".join(site.getsitepackages()))
    pip("install", "--target", packages, source, cwd=tmp_path)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "demo.py").write_text((ROOT / "examples/demo.py").read_text())
    where = run(python, "-c", "import callq; print(callq.__file__)", cwd=elsewhere).stdout
    assert where.startswith(str(packages))
    assert run(python, "demo.py", cwd=elsewhere).stdout.count("78498, 664579]") == 2


def test_the_wheel_is_whole_and_runs_from_another_folder(tmp_path):
    pip("wheel", ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    sources = {
        str(file.relative_to(base))
        for base, package in ((ROOT, "callq"), (ROOT / "backends", "callq_backends"))
        for file in (base / package).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info" not in name} == sources
    run_demo_from(wheel, tmp_path)


def test_it_installs_from_a_git_url(tmp_path):
    git = [require("git"), "--git-dir", tmp_path / "callq.git", "--work-tree", ROOT]
    author = ["-c", "user.name=callq", "-c", "user.email=callq@example.invalid"]
    run(git[0], "init", "--bare", tmp_path / "callq.git", cwd=tmp_path)
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, *author, "commit", "--no-gpg-sign", "--message", "snapshot", cwd=ROOT)
    run_demo_from(f"git+{(tmp_path / 'callq.git').as_uri()}", tmp_path)


@pytest.fixture
def plugin(tmp_path):
    """The environment in which a separate distribution with two backends is installed."""
    (project := tmp_path / "project").mkdir()
    files = {
        "pyproject.toml": """
            build-system = {requires = ["hatchling"], build-backend = "hatchling.build"}
            tool.hatch.build.include = ["*.py"]
            [project]
            name = "callq-counting"
            version = "1"
            entry-points.callq = {counting = "callq_counting", broken = "callq_broken"}
        """,
        "callq_counting.py": """
            import callq
            from callq_backends.thread import ThreadBackend
            launches = []
            class CountingBackend(ThreadBackend):
                def launch(self, launch):
                    launches.append(launch.worker)
                    super().launch(launch)
            @callq.hookimpl
            def callq_backend(name):
                return CountingBackend()
        """,
        "callq_broken.py": "raise RuntimeError('out of order')",
    }
    for name, text in files.items():
        (project / name).write_text(textwrap.dedent(text))
    pip("install", "--target", tmp_path / "site", project, cwd=tmp_path)
    return {"PYTHONPATH": str(tmp_path / "site")}


def test_a_third_partys_backend_works_beside_a_broken_one(tmp_path, plugin):
    source = """
        import callq, callq_counting, pytest
        with pytest.raises(callq.CallqError, match="out of order"):
            callq.TaskQueue(backend="broken")
        with pytest.raises(ValueError, match="broken, counting, dask"):
            callq.TaskQueue(backend="absent")
        for name in ("counting", "subprocess"):
            with callq.TaskQueue(2, backend=name) as q:
                assert [future.result() for future in q.broadcast(abs, -1)] == [1, 1]
        assert callq_counting.launches == [0, 1]
    """
    run_script(tmp_path, source, env=plugin)


def test_authors_get_the_contract_and_users_the_fixture(tmp_path, plugin):
    tests = """
        import os
        from callq.testing import BackendContract
        class TestCounting(BackendContract):
            backend = "counting"
        def elsewhere(pid):
            return os.getpid() != pid
        def test_mine(callq_queue, callq_backend):
            ran_elsewhere = callq_queue.submit(elsewhere, os.getpid()).result()
            assert ran_elsewhere == (callq_backend == "zmq")
    """
    (tmp_path / "test_user.py").write_text(textwrap.dedent(tests))
    command = [sys.executable, "-P", "-m", "pytest", "-v", "--import-mode=importlib"]
    backends = [f"--callq-backend={name}" for name in ("inline", "zmq", "counting")]
    shown = run(*command, *backends, "test_user.py", cwd=tmp_path, env=plugin).stdout
    assert shown.count("test_mine[") == 3
    assert "TestCounting::test_each_worker_can_be_addressed PASSED" in shown
