"""A task sees what any of the user's modules has done to another, and what followed from that."""

import os
import sys
import textwrap

import pytest
from support import run_script

CONFIG = """
import os, sqlite3
RATE, DATA, CONNECTION, PID = 1, None, None, os.getpid()
FOLDER = os.path.join("a", "b")
SIZES, NAMES = {"low": 1}, []
class Settings:
    def __init__(self): self.level = 0
    def load(self, level): self.level = level
settings = Settings()
class Options:
    debug, table = False, None
def current(): return settings
def double(): return 2 * RATE
def fetch(): return "real"
def look():
    data = DATA and (len(DATA), DATA[0]), Options.table and len(Options.table)
    return RATE, FOLDER, dict(SIZES), list(NAMES), settings.level, Options.debug, fetch(), data
def pid(): return PID
"""

# Each is the body of a function in another module than `config`.
CHANGES = {
    "a computed constant": "config.FOLDER = 'c'",
    "an item": "config.SIZES['low'] = 2",
    "a method of a container": "config.NAMES.append('x')",
    "an augmented name": "from config import NAMES; NAMES += ['x']",
    "an attribute": "config.settings.level = 2",
    "an imported object": "from config import settings; settings.level = 2",
    "an object under another name": "from config import settings as s; s.level = 2",
    "a module under another name": "import config as c; c.FOLDER = 'c'",
    "a local alias": "sizes = config.SIZES; sizes['low'] = 2",
    "a getter's object": "found = config.current(); found.level = 2",
    "a method of its own": "config.settings.load(2)",
    "a helper that is given it": "(lambda s: s.load(2)).__call__(config.settings)",
    "a class's attribute": "config.Options.debug = True",
    "a computed name": "[setattr(config, *item) for item in {'FOLDER': 'c'}.items()]",
    "the module's dict": "vars(config).update(FOLDER='c')",
    "a patch": "mock.patch('config.fetch', lambda: 'fake').start()",
    "a patched object": "mock.patch.object(config, 'FOLDER', 'c').start()",
    "a large list": "config.DATA = list(range(100_000))",
    "a large string": "config.DATA = 'x' * 100_000",
    "a large attribute": "config.Options.table = list(range(100_000))",
    "one beside a connection": "config.CONNECTION = sqlite3.connect(':memory:'); config.RATE = 2",
}

MAIN = """
import callq, os, sqlite3
from unittest import mock
{imports}
def change():
    {change}
def main(is_early):
    is_early and change()
    with callq.TaskQueue(1) as q:
        before = q.submit(config.look).result()
        is_early or change()
        assert (before == config.look()) == is_early
        assert q.submit(config.look).result() == config.look()
        assert q.submit(lambda: config.look()).result() == config.look()
"""


def write(folder, **modules):
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))


@pytest.mark.parametrize("is_early", [True, False], ids=["before the queue", "between tasks"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_by_another_module(tmp_path, change, is_early):
    write(tmp_path, config=CONFIG, cli=MAIN.format(imports="import config", change=CHANGES[change]))
    run_script(tmp_path, f"from cli import main; main({is_early})")


def test_an_application_gives_the_same_once_it_is_installed(tmp_path):
    change = "config.RATE = 2; config.settings.load(3)"
    main = MAIN.format(imports="from . import config", change=change)
    write(packages := tmp_path / "site-packages" / "shop", __init__="", config=CONFIG, cli=main)
    path = os.pathsep.join([str(packages.parent), *sys.path])
    run_script(tmp_path, "from shop.cli import main; main(False)", env={"PYTHONPATH": path})


def test_a_value_may_grow_and_shrink_and_a_workers_own_still_wins(tmp_path):
    write(tmp_path, config=CONFIG)
    source = """
        import callq, config
        def assign(): config.DATA = "own"
        with callq.TaskQueue(1) as q:
            for config.DATA in ([1], [2] * 100_000, [3], None, "x" * 100_000, [4] * 100_000):
                assert q.submit(config.look).result() == config.look()
            config.DATA[0] = 5
            assert q.submit(config.look).result() == config.look()
            q.submit(assign).result()
            config.DATA = [6] * 100_000
            assert q.submit(config.look).result()[-1][0] == (3, "o")
    """
    run_script(tmp_path, source)


def test_a_patch_that_has_ended_leaves_nothing_behind(tmp_path):
    test = """
        import callq, config
        from unittest import mock
        def main():
            with callq.TaskQueue(1) as q:
                assert q.submit(config.look).result() == (before := config.look())
                with mock.patch("config.fetch", lambda: "fake"), mock.patch.dict(config.SIZES, a=1):
                    assert q.submit(config.look).result() == config.look() != before
                assert q.submit(config.look).result() == before
    """
    write(tmp_path, config=CONFIG, trial=test)
    run_script(tmp_path, "from trial import main; main()")


MODEL = """
import dataclasses, os, sqlite3
import config, middle
from config import RATE, settings
LIMIT, PID, SLOT = 10 * config.RATE, os.getpid(), os.getenv("SLOT", settings.level)
TWICE, LEVEL, FURTHER = config.double(), settings.level + 1, middle.SCALE + 1
DB = sqlite3.connect(f"{settings.level} {RATE}.db")
@dataclasses.dataclass
class Run:
    rate: int = config.RATE
def step(rate=config.RATE, shared=settings): return rate, shared is settings
def look():
    file = DB.execute("pragma database_list").fetchone()
    return LIMIT, RATE, TWICE, LEVEL, FURTHER, Run().rate, step(), file
def own(): return PID == os.getpid(), SLOT
"""
MIDDLE = "from config import *\nSCALE = 3 * RATE + 100 * settings.level + 1000 * len(NAMES)"
CHANGE = "config.RATE = 5\nconfig.settings.level = 2\nconfig.NAMES.append(1)"


@pytest.mark.parametrize("task", ["model.look", "lambda: model.look()", "late"])
@pytest.mark.parametrize(
    "order",
    [
        f"{CHANGE}\nimport model",
        f"import model\n{CHANGE}",
        f"import middle\n{CHANGE}\nimport model",
        "config.RATE = 5\nimport model\nconfig.FOLDER = 'c'",
        f"def change(): {CHANGE.replace(chr(10), ';')}\nimport model\nchange()",
        "def change(): config.RATE = 5\nif True: import model\nchange()",
        "def change(): config.RATE = 5\nchange()\nimport model",
        "def load(): import model\nload()\nconfig.RATE = 5\nimport model",
        "config.RATE = 5\nimport model\nconfig.RATE = 7",
        "config.RATE = 5\nimport model\nconfig.RATE = 1",
        "import model\nconfig.RATE = 5\nq.submit(config.double).result()",
        f"import model\n{CHANGE}\nq.submit(config.look).result()",
        f"import middle\n{CHANGE}\nq.submit(config.look).result()\nimport model",
        f"{CHANGE}\nq.submit(config.look).result()\nimport model",
    ],
)
def test_an_import_computes_what_it_did_in_the_caller(tmp_path, order, task):
    write(tmp_path, config=CONFIG, model=MODEL, middle=MIDDLE)
    check = f"""
        there = q.submit({task}).result()
        assert there == model.look(), (there, model.look())
        assert q.submit(config.look).result() == config.look()
        assert q.submit(model.own).result() == (True, "own")
    """
    start = "import callq, config\nq = callq.TaskQueue(1, env={'SLOT': 'own'})\n"
    start += "def late():\n    from model import look\n    return look()\n"
    run_script(tmp_path, start + order + textwrap.dedent(check))


@pytest.mark.parametrize("task", ["lambda: plugin.look()", "late"])
def test_what_a_module_does_to_another_as_it_is_imported_counts_once(tmp_path, task):
    plugin = """
        import config
        config.NAMES.append("x")
        config.FOLDER += "x"
        config.SIZES["low"] = config.RATE = 2
        def look(): pass
    """
    write(tmp_path, config=CONFIG, plugin=plugin)
    source = f"""
        import callq, config, plugin
        def late(): import plugin
        with callq.TaskQueue(1) as q:
            config.SIZES["low"] = config.RATE = 3
            assert q.submit(config.look).result() == config.look()
            q.submit({task}).result()
            assert q.submit(config.look).result() == config.look()
    """
    run_script(tmp_path, source)


def test_code_that_is_nested_very_deeply_is_read_too(tmp_path):
    deep = f"import config\ndef change(): config.FOLDER = {' + '.join(['str(1)'] * 500)}"
    write(tmp_path, config=CONFIG, deep=deep)
    source = """
        import callq, config, deep
        deep.change()
        assert callq.TaskQueue(1).submit(config.look).result() == config.look()
    """
    run_script(tmp_path, source)


def test_a_text_is_read_though_something_else_parses_meanwhile(tmp_path):
    source = """
        import ast, gc
        from callq.shipping.settings import texts
        others = [1]
        gc.collect()
        gc.callbacks.append(lambda *_: others and others.pop() and ast.parse("1"))
        assert len(texts.parse("x = [1]\\n" * 5000).body) == 5000
    """
    run_script(tmp_path, source)


def test_threads_that_submit_for_the_first_time_at_once_all_get_it_right(tmp_path):
    padding = "".join(f"def f{n}(x): return [x.a.b for _ in x]\n" for n in range(300))
    write(tmp_path, config=CONFIG + padding, model=MODEL + padding, middle="SCALE = 0")
    source = """
        import callq, config, sys
        from concurrent.futures import ThreadPoolExecutor
        config.RATE = 5
        config.FOLDER = "c"
        import model
        sys.setswitchinterval(1e-4)
        with callq.TaskQueue(2) as q, ThreadPoolExecutor(6) as threads:
            tasks = [model.look, config.look] * 4
            assert [*threads.map(lambda f: q.submit(f).result(), tasks)] == [f() for f in tasks]
    """
    run_script(tmp_path, source)


def test_an_object_that_only_tasks_touch_is_never_pickled(tmp_path):
    model = """
        class Net:
            def __reduce__(self): raise SystemExit("it was pickled")
            def eval(self): pass
            def run(self, x): return x
        net = Net()
    """
    tasks = """
        from model import net
        def predict(x):
            net.eval()
            return net.run(x)
        def other(x):
            print(net)
            return net.run(x)
    """
    write(tmp_path, model=model, work=tasks)
    run_script(tmp_path, "import callq, work; callq.TaskQueue(1).submit(work.predict, 1).result()")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows the umask")
def test_a_task_has_the_umask_of_its_submit_unless_its_worker_set_one(tmp_path):
    source = """
        import callq, os
        def mode(name):
            open(name, "x").close()
            return os.stat(name).st_mode & 0o777
        with callq.TaskQueue(1) as q:
            for mask in (0o022, 0o077, 0o007):
                os.umask(mask)
                assert q.submit(mode, str(mask)).result() == 0o666 & ~mask
            q.setup(os.umask, 0o066)
            os.umask(0)
            assert q.submit(mode, "own").result() == 0o600
    """
    run_script(tmp_path, source)


@pytest.mark.parametrize("task", ["lambda: imaging.limits.look()", "late", "style.look"])
def test_a_constant_that_is_assigned_in_any_library_follows(tmp_path, task):
    limits = """
        MOST = 1
        class Theme:
            name = property(lambda self: self._name, lambda self, x: setattr(self, "_name", x))
            _name = "plain"
        theme = Theme()
        def look(): return MOST, theme.name
    """
    write(package := tmp_path / "site-packages/imaging", __init__="", limits=limits)
    style = "from imaging import limits\nlimits.MOST = 2\ndef look(): return limits.look()"
    write(tmp_path, style=style)
    source = f"""
        import callq, imaging.limits, style
        from imaging import limits
        def late():
            from imaging.limits import look
            return look()
        def own(): limits.MOST = "own"
        with callq.TaskQueue(1) as q:
            for most in (None, 3):
                limits.MOST = most
                imaging.limits.theme.name = f"dark {{most}}"
                assert q.submit({task}).result() == q.submit(style.look).result() == limits.look()
            q.setup(own)
            limits.MOST = 4
            assert q.submit({task}).result() == ("own", "dark 3")
    """
    path = os.pathsep.join([str(package.parent), *sys.path])
    run_script(tmp_path, source, env={"PYTHONPATH": path})


def test_a_guard_stays_behind_with_its_connection(tmp_path):
    work = """
        import config, sqlite3
        def ask(path):
            if config.Options.debug != path:
                config.Options.table = sqlite3.connect(path)
                config.Options.debug = path
            return config.Options.table.execute("select 1").fetchone()
    """
    write(tmp_path, config=CONFIG, app=work)
    source = """
        import app, callq
        assert app.ask(":memory:") == callq.TaskQueue(1).submit(app.ask, ":memory:").result()
    """
    assert "config.Options.table cannot be pickled" in run_script(tmp_path, source).stderr


def test_what_is_assigned_in_a_requests_context_is_no_setting(tmp_path):
    pytest.importorskip("flask")
    source = """
        import callq, flask
        with callq.TaskQueue(1) as q, flask.Flask("app").test_request_context():
            flask.g.user = "someone"
            assert q.submit(flask.has_request_context).result() is False
    """
    assert run_script(tmp_path, source).stderr == ""


def test_what_an_import_computed_from_a_value_that_has_changed_since_is_kept(tmp_path):
    model = """
        import config, os
        from config import RATE
        LOW = config.SIZES["low"]
        TABLE = [LOW, 2 * RATE]
        PID = os.getpid()
        def look(): return RATE, LOW, TABLE, config.look(), PID == os.getpid()
    """
    write(tmp_path, config=CONFIG, model=model)
    source = """
        import callq, config
        config.RATE = config.SIZES["low"] = int("2")
        import model
        config.RATE = config.SIZES["low"] = int("3")
        assert callq.TaskQueue(1).submit(model.look).result() == model.look()
    """
    run_script(tmp_path, source)


def test_an_assigned_value_that_cannot_travel_fails_only_the_tasks_that_use_it(tmp_path):
    store = "import sqlite3\nDB = sqlite3.connect('real')\ndef ask(): return DB.total_changes"
    trial = "from unittest import mock\ndef patch(): return mock.patch('config.fetch')"
    write(tmp_path, config=CONFIG, store=store, trial=trial)
    source = """
        import callq, config, sqlite3, store, trial
        def connect(): store.DB = sqlite3.connect(":memory:")
        store.DB = sqlite3.connect(":memory:")
        with callq.TaskQueue(1) as q:
            with trial.patch():
                assert "config.fetch that cannot be" in str(q.submit(config.look).exception())
                assert q.submit(config.double).result() == 2
            assert q.submit(config.look).result() == config.look()
            assert isinstance(q.submit(store.ask).exception(), callq.SerializationError)
            q.setup(connect)
            assert q.submit(store.ask).result() == 0
    """
    run_script(tmp_path, source)


STORE = "import sqlite3\nDB = sqlite3.connect('real')\ndef ask(): return DB.total_changes"
HOOKS = "import sqlite3, store\ndef on_start(): store.DB = sqlite3.connect('other')"
CONNECTING = """
import callq, hooks, sqlite3, store
from unittest import mock
q = callq.TaskQueue(1)
def connect(): store.DB = sqlite3.connect("other")
def ask(): assert q.submit(store.ask).result() == 0
def refused(): assert "store.DB that cannot be" in str(q.submit(store.ask).exception())
"""


@pytest.mark.parametrize(
    "program",
    [
        "ask()\nconnect()\nrefused()",
        "connect()\nrefused()",
        "def main():\n    connect()\n    refused()\nmain()",
        "def main():\n    store.DB = sqlite3.connect('other')\n    refused()\n[main][0]()",
        "ask()\nhooks.on_start()\nrefused()",
        "ask()\nstore.DB = sqlite3.connect('other')\nrefused()",
    ],
)
def test_a_connection_in_place_of_an_imports_own_is_refused_once_it_is_there(tmp_path, program):
    write(tmp_path, store=STORE, hooks=HOOKS)
    run_script(tmp_path, CONNECTING + program)


@pytest.mark.parametrize(
    "program",
    [
        "def main():\n    if not q: connect()\n    ask()\nmain()",
        "try: pass\nexcept OSError: connect()\nask()",
        "def main():\n    with mock.patch('store.DB', sqlite3.connect('other')):\n"
        "        q.submit(store.ask).exception()\n    ask()\nmain()",
    ],
)
def test_one_that_was_never_assigned_or_is_gone_again_stops_nothing(tmp_path, program):
    write(tmp_path, store=STORE, hooks=HOOKS)
    run_script(tmp_path, CONNECTING + program)


@pytest.mark.parametrize(
    "order",
    [
        "app.configure()\nimport model",
        "import model\napp.configure()",
        "def main():\n    app.configure()\n    import model\nmain()",
        "app.configure()\napp.load()",
        "app.load()\napp.configure()",
        "app.load()\nconfig.RATE = config.settings.level = 5",
    ],
)
def test_an_import_computes_the_same_when_another_modules_functions_decide_the_order(
    tmp_path, order
):
    app = """
        import config
        def configure(): change()
        def change(): config.RATE = config.settings.level = 5
        def load(): import model
    """
    model = """
        import config
        from config import settings
        LIMIT = config.RATE + settings.level
        def look(): return LIMIT, settings is config.settings, settings.level
    """
    write(tmp_path, config=CONFIG, app=app, model=model)
    check = """
        look = sys.modules["model"].look
        assert callq.TaskQueue(1).submit(look).result() == look()
    """
    run_script(tmp_path, f"import app, callq, config, sys\n{order}{textwrap.dedent(check)}")
