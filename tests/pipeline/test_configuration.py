"""What reaches a result only through a library, the `PATH` or a worker's state."""

import os
import sys
from pathlib import Path

import pytest
from pipeline.reads import targets
from pipeline.workspace import build
from support import run_script

import callq
from callq.pipeline import DefinitionError

pytestmark = pytest.mark.slow

SOLVER = """
import os
OPTIONS, KINDS, LIMIT, MODE = {"steps": 1}, {}, 1, os.getenv("SOLVER_MODE")
def set_options(**options): OPTIONS.update(options)
def register(name, kind=None): return KINDS.setdefault(name, kind) if kind else (
    lambda kind: KINDS.setdefault(name, kind))
def solve(): return OPTIONS["steps"], LIMIT, [kind().size() for kind in KINDS.values()]
def names(): return len(list(os.environ))
def site(): return os.getenv("DATA_CATALOG"), os.getenv("OMP_NUM_THREADS", "")[:0]
"""
PREPARE = """
import logging, solver, time
STARTED, SPARE = time.time(), 10
print(f"started at {STARTED}", solver.LIMIT)
logging.getLogger("solver").setLevel(logging.INFO)
STEPS, IS_STRICT = 2, False
solver.set_options(steps=STEPS)
if IS_STRICT:
    solver.LIMIT = 3
class Maze:
    def size(self): return 4
solver.register("maze", Maze)
@solver.register("grid")
class Grid:
    def size(self): return 5
def unrelated(): return 6
"""


@pytest.fixture
def solver(project, monkeypatch):
    packages = project.folder / "site-packages"
    (info := packages / "solver-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: solver\nVersion: 1")
    (info / "RECORD").write_text("solver.py,,\n")
    (packages / "solver.py").write_text(SOLVER)
    monkeypatch.syspath_prepend(packages)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))


@pytest.mark.parametrize("place", ["prepare", "flow"])
def test_a_statement_that_configures_a_library_counts_with_what_it_names(project, solver, place):
    flow = targets({"solved": "solver.solve()", "other": "0"})
    start = PREPARE if place == "flow" else "import prepare, solver\n"
    project.write(prepare=PREPARE, flow=start + flow)
    assert project.run()[1]["solved"] == "(2, 1, [4, 5])"
    for old, new in ("return 6", "return 7"), ("started at", "at"), ("INFO", "DEBUG"), ("10", "11"):
        project.edit(place, old, new)
    assert project.load().outdated() == {}
    for old, new, value in [
        ("2, False", "8, False", (8, 1, [4, 5])),
        ("False", "True", (8, 3, [4, 5])),
        ("return 4", "return 0", (8, 3, [0, 5])),
        ("return 5", "return 9", (8, 3, [0, 9])),
        ("solver.set_options(steps=STEPS)", "", (1, 3, [0, 9])),
    ]:
        project.edit(place, old, new)
        assert project.load().outdated() == {"solved": "the configuration of `solver` changed"}
        assert project.run() == [["solved"], {"solved": repr(value), "other": "0"}]


def test_so_does_a_function_that_an_import_calls_to_configure_one(project, solver):
    project.write(
        helpers="""
            import solver
            def tune(steps): apply(steps)
            def apply(steps): solver.set_options(steps=steps + 1)""",
        prepare="import helpers, solver\nhelpers.tune(2)\ndef show(): print('a')\nshow()",
        flow="import prepare, solver\n" + targets({"solved": "solver.solve()[0]", "other": "0"}),
    )
    assert project.run()[1]["solved"] == "3"
    project.edit("prepare", "'a'", "'b'")
    assert project.run()[0] == []
    for module, old, new, value in [("prepare", "2", "4", "5"), ("helpers", "+ 1", "+ 2", "6")]:
        project.edit(module, old, new)
        assert project.run() == [["solved"], {"solved": value, "other": "0"}]


KEPT = {  # by a library that nothing can read
    "setattr": "setattr(vault.get_context(), 'steps', 2)",
    "a comprehension": "[vault.set_steps(n) for n in [2]]",
    "a branch": "try:\n    if vault: vault.set_steps(2)\nexcept OSError: pass",
    "a name that is bound again": "n = 2\nvault.set_steps(n)\nn = 5",
    "a value that is taken out": "GIVEN = {'steps': 2}\nvault.set_steps(GIVEN.pop('steps'))",
    "a name that the guard binds": "n = 2\nvault.set_steps(n)\nif __name__ == '__main__': n = 5",
    "a function that is defined again": "def n(): return 2\nvault.set_steps(n())\ndef n(): pass",
    "an augmented name": "from vault import OPTIONS\nOPTIONS |= {'more': 2 - 1}",
    "a library's own object": "from vault import OPTIONS\nOPTIONS['more'] = 2 - 1",
    "another module's constant": "vault.set_steps(helpers.STEPS)",
    "a function under another name": "from helpers import tune as prepare\nprepare(2)",
    "a function that imports it": "helpers.import_and_tune(2)",
    "a chain": "vault.sql(2).run()",
    "a loop": "OPTIONS = {'steps': 2}\nfor item in OPTIONS: vault.set_option(item, OPTIONS[item])",
    "a method": "helpers.Tuner().apply(2)",
    "an object's method": "tuner = helpers.Tuner()\ntuner.apply(2)",
    "a constructor": "helpers.Tuned(2)",
    "a context": "context = vault.get_context()\ncontext.steps = 2",
}
VAULT = """
import json, types
def _make():
    kept = types.SimpleNamespace(steps=1)
    return lambda: kept
get_context = _make()
def set_steps(steps): get_context().steps = steps
def configure(path): set_steps(json.load(open(path)))
OPTIONS = {'more': 0}
def solve(): return get_context().steps + OPTIONS['more']
def set_option(key, value): setattr(get_context(), key, value)
class sql:
    def __init__(self, steps): self.steps = steps
    def run(self): set_steps(self.steps)
"""
HELPERS = """
import vault
STEPS = int("2")
def tune(steps): return vault.set_steps(steps)
def import_and_tune(steps):
    from vault import set_steps
    set_steps(steps)
class Tuner:
    def apply(self, steps): self._apply(steps)
    def _apply(self, steps): vault.set_steps(steps)
class Tuned:
    def __init__(self, steps): tune(steps)
"""


@pytest.fixture
def vault(project, solver):
    (info := project.folder / "site-packages/vault-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: vault\nVersion: 1")
    (info / "RECORD").write_text("vault.py,,\n")
    (info.parent / "vault.py").write_text(VAULT)
    flow = "import prepare, vault\n" + targets({"solved": "vault.solve()", "other": "0"})
    project.write(helpers=HELPERS, flow=flow)


@pytest.mark.parametrize("way", KEPT)
def test_every_way_to_a_setter_counts(project, vault, way):
    project.write(prepare=f"import helpers, vault\n{KEPT[way]}\nspare = helpers.Tuner(), 7")
    assert project.run()[1]["solved"] == "2"
    project.edit("prepare", "7", "8")
    assert project.run()[0] == []
    project.edit("prepare" if "2" in KEPT[way] else "helpers", "2", "3")
    assert project.run() == [["solved"], {"solved": "3", "other": "0"}]


def test_so_do_the_variables_and_files_that_it_names(project, vault, monkeypatch):
    prepare = """
        import os, pathlib, vault
        HERE, NAME = pathlib.Path(__file__).parent, "steps.json"
        def configure(): vault.configure(HERE / "settings" / NAME)
        configure()
        if os.getenv("QUICK"): vault.set_steps(0)
    """
    project.write(prepare=prepare)
    (project.folder / "settings").mkdir()
    for steps in "23":
        (project.folder / "settings/steps.json").write_text(steps)
        assert project.run()[1]["solved"] == steps
    monkeypatch.setenv("QUICK", "1")
    assert project.run() == [["solved"], {"solved": "0", "other": "0"}]


@pytest.mark.parametrize(
    "statements",
    [
        "OPTIONS = {'steps': 2}\nvault.set_steps(OPTIONS['steps'])",
        "for steps in [1, 2]: vault.set_steps(steps)",
        "def tune(steps): solver.set_options(steps=steps)\ntune(2)",
        "steps = 2\nsolver.set_options(steps=steps)\nsteps = 5",
    ],
)
def test_a_scripts_settings_reach_its_workers(project, vault, statements):
    flow = targets({"solved": "vault.solve() * solver.solve()[0]"})
    project.write(flow=f"import solver, vault\n{statements}\n{flow}")
    assert project.run()[1] == {"solved": "2"}
    project.edit("flow", "2", "3")
    assert project.run()[1] == {"solved": "3"}


def test_a_declared_setting_counts_wherever_it_is_changed(project, solver):
    declared = "callq.follow_setting(lambda: solver.LIMIT, lambda x: setattr(solver, 'LIMIT', x))"
    bodies = {"a": "setattr(solver, 'LIMIT', 9)", "b": "solver.solve()[1]"}
    project.write(flow=f"import solver\n{declared}\n" + targets(bodies))
    driver = """
        import flow, solver
        def main():
            with open("limit") as file: solver.LIMIT = int(file.read())
            print(*sorted(flow.pipe.make(max_workers=1).built), flow.pipe.read("b"))
        main()
    """
    for limit, said in ["2", "a b 2"], ["2", "2"], ["1", "a b 1"]:
        (project.folder / "limit").write_text(limit)
        assert run_script(project.folder, driver).stdout.strip() == said


def test_the_standard_library_counts_too(project):
    flow = targets({"kind": "guess_type('a.foo')[0]", "other": "len('a')"})
    top = "import mimetypes\nfrom mimetypes import guess_type\n"
    project.write(flow=f"{top}mimetypes.add_type('a/one', '.foo')\n{flow}")
    assert project.run()[1]["kind"] == "'a/one'"
    project.edit("flow", "a/one", "a/two")
    assert project.run() == [["kind"], {"kind": "'a/two'", "other": "1"}]
    assert project.callq("outdated", "flow.py")[0] == ""


def test_a_script_is_imported_only_if_a_statement_counts(project, vault):
    noting = "import vault\nprint('imported')\n"
    project.write(flow=noting + targets({"solved": "vault.solve()"}))
    assert project.python("flow.py")[0].count("imported") == 1
    project.write(flow=noting + "vault.set_steps(2)\n" + targets({"solved": "vault.solve()"}))
    said, warned = project.python("flow.py")
    assert (said.count("imported"), '"2"' in said, warned) == (2, True, "")


def test_a_target_has_what_its_script_binds_under_the_guard(project, vault):
    source = """
        import callq, vault
        pipe = callq.Pipeline()
        vault.set_steps(2)
        FACTOR = 1
        def change():
            global FACTOR
            FACTOR = 10
        @pipe.target
        def scaled(): return vault.solve() * FACTOR
        if __name__ == "__main__":
            import math
            def helper(): return math.floor(vault.solve() + 1.5)
            pipe.target(name="guarded")(lambda: helper())
            change(), pipe.make(max_workers=1)
            print(pipe.read("scaled"), pipe.read("guarded"))
    """
    assert run_script(project.folder, source).stdout.split() == ["20", "3"]


BUILDING = """
import callq, vault
pipe = callq.Pipeline()
vault.set_steps(2)
@pipe.target
def solved(): return vault.solve()
if {}:
    print(pipe.make(max_workers=1).built, pipe.read("solved"))
"""


def test_a_script_that_cannot_be_imported_is_told_what_its_workers_lack(project, vault):
    later = "vault.set_steps(7)\nassert pipe.outdated() == {}"
    ended = run_script(project.folder, BUILDING.format(True) + later)
    assert ended.stdout == "['solved'] 1\n"
    assert "workers do not run" in ended.stderr and "vault.set_steps(2)" in ended.stderr
    assert "(7)" not in ended.stderr
    ended = run_script(project.folder, BUILDING.format("__name__ == '__main__'"))
    assert (ended.stdout, ended.stderr) == ("['solved'] 2\n", "")


def test_so_is_a_script_that_imports_the_pipeline(project, vault):
    project.write(flow="import vault\n" + targets({"solved": "vault.solve()"}))
    driver = "import flow, vault\nvault.set_steps(2)\nflow.pipe.make()\nvault.set_steps(7)"
    said = run_script(project.folder, driver).stderr
    assert said.count("workers do not run") == 1 and "vault.set_steps(2)" in said


def test_workers_import_a_script_as_the_caller_began_it_and_as_far_as_it_has_got(project, vault):
    source = """
        import callq, os, sys, vault
        os.chdir("data")
        sys.argv.append("2")
        vault.set_steps(len(sys.argv))
        os.environ["PLACES"] = os.environ.get("PLACES", "") + ":x"
        os.environ["MODE"] = "usual"
        pipe = callq.Pipeline()
        @pipe.target
        def seen():
            return vault.solve(), os.listdir(), os.environ["PLACES"], os.environ["MODE"]
        if __name__ == "__main__":
            os.environ["MODE"] = "chosen"
            pipe.make(max_workers=1)
            print(pipe.read("seen"))
        vault.set_steps(7)
    """
    (project.folder / "data" / "inner").mkdir(parents=True)
    assert run_script(project.folder, source).stdout == "(2, ['inner'], ':x', 'chosen')\n"


def test_a_notebook_is_told_too_and_cannot_vouch_for_its_own_process(project, vault):
    driver = """
        from IPython.core.interactiveshell import InteractiveShell
        for cell in [
            "import callq, vault\\npipe = callq.Pipeline()\\nvault.set_steps(2)",
            "# Label encoding: cities\\n%time print(1);",
            "@pipe.target\\ndef solved(): return vault.solve()",
            "assert [pipe.make(max_workers=0).built for _ in 'ab'] == [['solved']] * 2",
            "assert [pipe.make(max_workers=1).built for _ in 'ab'] == [['solved'], []]",
        ]:
            InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()
    """
    said = run_script(project.folder, driver, env={"IPYTHONDIR": str(project.folder)}).stderr
    assert said.count("workers do not run") == 1 and "`vault.set_steps(2)`" in said


WITH_SETUP = """
import callq, decimal, os, pathlib, helpers, vault
SEEN = {"calls": 0}
def configure():
    print("configured")
    vault.set_steps(int(pathlib.Path("steps").read_text()) + 0)
    helpers.STEPS, decimal.getcontext().prec, SEEN["calls"] = 8, 3, 1
pipe = callq.Pipeline(setup=configure)
@pipe.target(map={"n": [1, 2, 3]})
def solved(n): return vault.solve(), helpers.STEPS, str(decimal.Decimal(1) / 3), SEEN["calls"]
@pipe.target(timeout=60)
def other(): return 0
built = pipe.make(max_workers=int(os.environ["WORKERS"])).built
assert (helpers.STEPS, SEEN) == (2, {"calls": 0})
print(sorted(built), set(pipe.read("solved")))
"""


@pytest.mark.parametrize("workers", ["0", "1"])
def test_setup_runs_once_in_each_worker_and_is_code_of_every_target(project, vault, workers):
    def run(source):
        *calls, said = run_script(project.folder, source, env={"WORKERS": workers}).stdout.split(
            "\n"
        )[:-1]
        return len(calls), said

    (project.folder / "steps").write_text("2")
    assert run(WITH_SETUP) == (1, "['other', 'solved'] {(2, 8, '0.333', 1)}")
    assert run(WITH_SETUP) == (0, "[] {(2, 8, '0.333', 1)}")
    (project.folder / "steps").write_text("3")
    assert run(WITH_SETUP) == (1, "['other', 'solved'] {(3, 8, '0.333', 1)}")
    assert run(WITH_SETUP.replace("+ 0", "+ 1")) == (1, "['other', 'solved'] {(4, 8, '0.333', 1)}")


@pytest.mark.parametrize("workers", [0, 1])
def test_what_setup_changes_holds_under_any_name_and_in_the_environment(project, workers):
    project.write(
        conf="SIZES = {'a': 1}", user="from conf import SIZES\ndef a(): return SIZES['a']"
    )
    source = f"""
        import callq, conf, os, user
        def configure(): conf.SIZES["a"], os.environ["MODE"] = 2, "fast"
        pipe = callq.Pipeline(setup=configure)
        @pipe.target(map={{"n": [1, 2]}})
        def seen(n): return user.a(), os.getenv("MODE")
        pipe.make(max_workers={workers})
        assert (pipe.read("seen"), pipe.outdated()) == ([(2, "fast")] * 2, {{}})
        assert (user.a(), os.getenv("MODE")) == (1, None)
    """
    run_script(project.folder, source)


@pytest.mark.parametrize("workers", [0, 1])
def test_targets_have_the_callers_folder_wherever_setup_went(project, workers):
    source = f"""
        import callq, os
        pipe, here = callq.Pipeline(setup=lambda: os.chdir("..")), os.getcwd()
        pipe.target(name="folder", map={{"n": [1, 2]}})(lambda n: os.getcwd())
        pipe.make(max_workers={workers})
        assert (pipe.read("folder"), os.getcwd()) == ([here] * 2, here)
    """
    run_script(project.folder, source)


def test_a_lent_worker_that_ran_another_setup_is_replaced(project, vault):
    driver = """
        import callq, functools, vault
        def main():
            with callq.TaskQueue(1) as q:
                for setup in (functools.partial(vault.set_steps, 5), None):
                    pipe = callq.Pipeline(setup=setup)
                    pipe.target(name="solved")(lambda: vault.solve())
                    pipe.make(executor=q)
                    print(pipe.read("solved"), end=" ")
            pipe = callq.Pipeline(setup=lambda: vault.set_steps(6))
            pipe.target(name="solved")(lambda: vault.solve())
            print(pipe.debug("solved"))
        main()
    """
    assert run_script(project.folder, driver).stdout == "5 1 6\n"


def test_a_setup_that_fails_fails_the_targets_with_its_error(tmp_path):
    with pytest.raises(DefinitionError, match="setup must be a function"):
        callq.Pipeline(tmp_path, setup="configure")
    pipe = callq.Pipeline(tmp_path, setup=lambda: 1 / 0)
    pipe.target(name="a")(lambda: 1)
    [failure] = pipe.make(max_workers=1, keep_going=True).failures
    assert isinstance(failure.error, ZeroDivisionError)


@pytest.mark.parametrize(
    "seeding",
    ["np.random.seed(42)", "def start(n): random.seed(n)\nstart(42)", "seeders.set_seed(42)"],
)
def test_a_seed_at_the_top_changes_every_tasks_numbers(project, solver, seeding):
    (info := project.folder / "site-packages/seeders-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: seeders\nVersion: 1")
    (info / "RECORD").write_text("seeders.py,,\n")
    (info.parent / "seeders.py").write_text("import random\ndef set_seed(n): random.seed(n)")
    draw = targets({"draw": "seeders and (np.random.rand(), random.random())"})
    project.write(flow=f"import random, seeders, numpy as np\n{seeding}\nnp.seterr()\n{draw}")
    first = project.run()[1]
    project.edit("flow", "np.seterr()", "np.seterr(all='warn')")
    assert project.run() == [["draw"], first]
    project.edit("flow", "42", "43")
    assert project.run()[1] != first


def test_one_under_the_main_guard_matters_only_to_a_build_in_that_process(project, vault):
    main = """
import sys
if __name__ == "__main__":
    vault.set_steps(2)
    print(pipe.make(max_workers=int(sys.argv[1])).built, pipe.read("solved"))
    raise SystemExit
"""
    project.write(flow="import vault\n" + targets({"solved": "vault.solve()"}) + main)
    assert "runs in the process that ran `vault.set_steps(2)`" in project.python("flow.py", "0")[1]
    project.edit("flow", "(2)", "(3)")
    assert project.python("flow.py", "0")[0] == "['solved'] 3\n"
    assert project.python("flow.py", "1")[0] == "['solved'] 1\n"
    project.edit("flow", "(3)", "(4)")
    assert project.python("flow.py", "1") == ("[] 1\n", "")


def test_a_class_is_registered_as_the_target_has_it(project, solver):
    statements = "import solver\n@solver.register('maze')\nclass Maze: pass\n"
    project.write(flow=statements + targets({"a": "solver.KINDS['maze'] is Maze"}))
    assert project.run()[1] == {"a": "True"}


def test_such_a_statement_that_is_edited_but_not_reloaded_is_refused(project, solver):
    flow = "import prepare, solver\n" + targets({"solved": "solver.solve()"})
    project.write(prepare=PREPARE, flow=flow)
    build(pipe := project.load())
    project.edit("prepare", "steps=STEPS", "steps=9")
    assert "holds the earlier version" in pipe.outdated()["solved"]


def test_what_a_script_assigns_in_a_library_reaches_its_workers(project, solver):
    project.write(flow="import solver\nsolver.LIMIT = 2\n" + targets({"solved": "solver.solve()"}))
    assert project.run()[1] == {"solved": "(1, 2, [])"}
    project.edit("flow", "LIMIT = 2", "LIMIT = 3")
    assert project.run()[1] == {"solved": "(1, 3, [])"}


def test_the_variables_of_libraries_count_unless_they_cannot_matter(project, solver, monkeypatch):
    bodies = {"mode": "solver.MODE", "site": "solver.site()[0]", "hour": "time.localtime(0)[3]"}
    project.write(flow="import solver, time\n" + targets(bodies))
    monkeypatch.setenv("TZ", "UTC0")
    project.run()
    for name in ("OMP_NUM_THREADS", "SOLVER_CACHE_DIR", "SOLVER_VERBOSE", "UNRELATED"):
        monkeypatch.setenv(name, "1")
    assert project.load().outdated() == {}
    for name, value, changed in [
        ("DATA_CATALOG", "north", ["site"]),
        ("SOLVER_MODE", "fast", ["mode", "site"]),
        ("TZ", "EAST-3", list(bodies)),
    ]:
        monkeypatch.setenv(name, value)
        reason = f"environment variable `{name}` changed"
        assert project.load().outdated() == dict.fromkeys(changed, reason)
        values = project.run()[1]
    assert values == {"mode": "'fast'", "site": "'north'", "hour": "3"}
    monkeypatch.delenv("SOLVER_MODE")
    assert project.load().outdated()["mode"] == "environment variable `SOLVER_MODE` changed"


def test_a_library_that_lists_the_variables_hides_no_later_read(project, solver, monkeypatch):
    project.write(flow="import os, solver\n" + targets({"a": "solver.names() and os.getenv('X')"}))
    monkeypatch.setenv("X", "1")
    project.run()
    monkeypatch.setenv("X", "2")
    assert project.load().outdated() == {"a": "environment variable `X` changed"}


def test_a_program_that_was_missing_counts_once_it_appears(project, tracing, monkeypatch):
    searches = {
        "shell": "subprocess.getoutput('fancy-tool 2>/dev/null || echo plain')",
        "which": "shutil.which('fancy-tool') and 'fancy' or 'plain'",
        "direct": "attempt()",
    }
    helper = """
import shutil, subprocess
def attempt():
    try: return subprocess.check_output(["fancy-tool"], text=True).strip()
    except FileNotFoundError: return "plain"
"""
    project.write(flow=helper + targets(searches | {"other": "subprocess.call('true')"}))
    pipe = project.load()
    pipe.make(max_workers=1)
    assert pipe.outdated() == {} and "looked for fancy-tool" in pipe.log("shell")
    (tools := project.folder / "tools").mkdir()
    (tools / "fancy-tool").write_text("#!/bin/sh\necho fancy")
    (tools / "fancy-tool").chmod(0o755)
    monkeypatch.setenv("PATH", str(tools), prepend=os.pathsep)
    assert pipe.outdated() == dict.fromkeys(searches, "program `fancy-tool` appeared")
    pipe.make(max_workers=1)
    assert [pipe.read(name) for name in searches] == ["fancy"] * 3


@pytest.mark.parametrize(
    "loader", ["functools.cache(read)", "functools.lru_cache(8)(read)", "remembering()", "Slots()"]
)
def test_a_cache_of_any_kind_in_a_workers_state_is_not_stale(project, loader):
    project.write(
        flow=f"""
            import functools, pathlib
            def read(name): return pathlib.Path(name).read_text()
            def remembering():
                known = {{}}
                return lambda name: known.get(name) or known.setdefault(name, read(name))
            class Slots:
                __slots__ = ["known"]
                def __init__(self): self.known = {{}}
                def __call__(self, x): return self.known.get(x) or self.known.setdefault(x, read(x))
            @pipe.target(cross={{"name": ["a", "b"], "n": [1, 2]}})
            def text(name, n):
                state = callq.current().state
                if not hasattr(state, "load"): state.load = {loader}
                return state.load(name) * n"""
    )
    Path("a").write_text("a")
    pipe = project.load()
    with callq.TaskQueue(1) as queue:
        for text in "xy":
            Path("b").write_text(text)
            pipe.make(executor=queue)
            assert pipe.read("text") == ["a", "aa", text, text * 2]


def test_a_script_may_import_an_object_that_cannot_be_pickled(project):
    flow = "from store import DB\n" + targets({"a": "DB.execute('select 7').fetchone()[0]"})
    project.write(store="import sqlite3\nDB = sqlite3.connect(':memory:')", flow=flow)
    assert [project.run(), project.run()] == [[["a"], {"a": "7"}]] * 2
