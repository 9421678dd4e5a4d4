"""A task sees what any of the user's modules has done to another, and what followed from that."""

import os
import sys
import textwrap

import pytest
from support import run_script, slow

pytestmark = pytest.mark.slow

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


@pytest.mark.parametrize("is_early", [slow(True), False], ids=["before the queue", "between tasks"])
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
            config.DATA.insert(0, 5)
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


CORE = """
import functools
@functools.singledispatch
def show(x): return "generic"
class Reader: pass
HANDLERS, NAMES = {}, []
def register(f): HANDLERS[f.__name__] = f
def shown(): return show(1)
def readers(): return [each.__name__ for each in Reader.__subclasses__()]
def handled(): return HANDLERS["double"](4), list(NAMES)
"""
PLUGINS = """
import core, os, sqlite3
DB = sqlite3.connect(":memory:")
@core.show.register
def _(x: int): return "int"
class Csv(core.Reader): pass
core.NAMES.append("double")
def make(db, pid):
    def double(x): return db.execute(f"select 2 * {x}").fetchone()[0], pid == os.getpid()
    return double
core.register(make(DB, os.getpid()))
"""


@pytest.mark.parametrize("task", ["shown", "readers", "handled"])
@pytest.mark.parametrize(
    "imports",
    ["callq, core, plugins", "callq, app, core", "core, plugins, callq", "early, core, callq"],
)
def test_an_import_that_registers_something_is_made_in_the_worker(tmp_path, imports, task):
    app = "import os, plugins\nassert 'CALLQ_WORKER' not in os.environ"
    write(tmp_path, core=CORE, plugins=PLUGINS, app=app, early="import core, callq, plugins")
    source = f"""
        import {imports}
        there = callq.TaskQueue(1).submit(core.{task}).result()
        assert there == core.{task}(), there
    """
    run_script(tmp_path, source)


def test_a_module_that_submits_as_it_is_imported_has_its_changes_sent_instead(tmp_path):
    main = "import callq, config\nconfig.RATE = 4\nq = callq.TaskQueue(1)\nq.submit(int).result()"
    write(tmp_path, config=CONFIG, main=main)
    run_script(
        tmp_path, "import callq, config, main; assert main.q.submit(config.double).result() == 8"
    )


def test_a_module_that_only_tasks_import_sees_the_changes_too(tmp_path):
    write(tmp_path, config=CONFIG, heavy="from config import RATE\nLIMIT = 2 * RATE")
    source = """
        import callq, config, sys
        config.RATE = 5
        def task():
            import heavy
            return heavy.LIMIT
        assert callq.TaskQueue(1).submit(task).result() == 10 and "heavy" not in sys.modules
    """
    run_script(tmp_path, source)


def test_the_order_holds_in_a_project_of_many_modules(tmp_path):
    write(tmp_path, **{f"m{n}": "" for n in range(80)})
    write(tmp_path, config=CONFIG, model=MODEL, middle=MIDDLE, core=CORE, plugins=PLUGINS)
    source = """
        import callq, config, core, importlib
        for n in range(80): importlib.import_module(f"m{n}")
        config.RATE = 5
        import model, plugins
        config.RATE = 6
        with callq.TaskQueue(1) as q:
            assert [q.submit(f).result() == f() for f in (model.look, core.handled)] == [True] * 2
    """
    run_script(tmp_path, source)


SERVICE = """
import callq, os, sqlite3
DB, PID = sqlite3.connect(":memory:"), os.getpid()
def charge(): return "real", DB.total_changes, PID == os.getpid()
class Client:
    def send(self): return "real"
client = Client()
def work(): return charge(), Client().send(), client.send()
"""


@pytest.mark.parametrize(
    "patch",
    [
        "mock.patch('service.charge')",
        "mock.patch('service.charge', autospec=True)",
        "mock.patch('service.Client')",
        "mock.patch.object(service.Client, 'send', autospec=True)",
        "mock.patch.object(service.client, 'send')",
    ],
)
def test_a_mock_is_named_and_the_real_thing_never_runs_in_its_place(tmp_path, patch):
    write(tmp_path, service=SERVICE)
    source = f"""
        import service, callq
        from unittest import mock
        with callq.TaskQueue(1) as q:
            assert q.submit(service.work).result() == service.work()
            with {patch}:
                error = q.submit(service.work).exception()
                assert isinstance(error, callq.SerializationError), error
                assert "service." in str(error) and "is a mock" in str(error), error
            assert q.submit(service.work).result() == service.work()
    """
    run_script(tmp_path, source)


def test_a_wrapper_under_the_functions_own_name_wraps_the_workers_function(tmp_path):
    write(tmp_path, service=SERVICE)
    source = """
        import service, callq, functools
        def noted(real): return functools.wraps(real)(lambda: ("wrapped", real()))
        service.charge = noted(service.charge)
        with callq.TaskQueue(1) as q:
            assert [q.submit(f).result() == f() for f in (service.work, service.charge)] == [1, 1]
    """
    run_script(tmp_path, source)


def test_before_callq_is_imported_only_a_literal_shows_a_change(tmp_path):
    early = """
        import os
        RATE, SIZES, FOLDER, SLOT, INFO = 1, {"low": [1]}, os.path.join("a", "b"), None, {}
        class Options: debug = False
        def _start():
            global SLOT
            SLOT = os.getenv("SLOT")
        def start(): _start()
        start()
        INFO["pid"] = os.getpid()
        def look(): return RATE, SIZES, Options.debug, FOLDER, SLOT, INFO["pid"] == os.getpid()
    """
    write(tmp_path, early=early)
    source = """
        import early
        early.RATE, early.Options.debug, early.FOLDER = 2, True, "c"
        early.SIZES["low"].append(2)
        import callq
        there = callq.TaskQueue(1, env={"SLOT": "own"}).submit(early.look).result()
        assert there == (2, {"low": [1, 2]}, True, "a/b", "own", True), there
    """
    run_script(tmp_path, source, env={"SLOT": "callers"})


def test_each_task_has_the_values_of_its_own_submit(tmp_path):
    write(tmp_path, config=CONFIG)
    source = """
        import callq, config
        from callq.testing.tasks import Gate
        from pathlib import Path
        with callq.TaskQueue(1) as q:
            q.options(priority=9).submit((gate := Gate(Path("gate"))).hold)
            futures = []
            for rate in (1, 2, 3):
                config.RATE = rate
                futures.append(q.options(priority=rate).submit(config.double))
            gate.open()
            assert [each.result() for each in futures] == [2, 4, 6]
    """
    run_script(tmp_path, source)


def test_what_a_worker_put_in_an_assigned_object_outlasts_the_callers_edits(tmp_path):
    write(tmp_path, config=CONFIG, model="from config import DATA\ndef look(): return dict(DATA)")
    source = """
        import callq, config
        config.DATA = {"rate": 1, "gone": 0}
        import model
        def load(): dict.__setitem__(config.DATA, "model", "loaded")
        with callq.TaskQueue(1, initializer=load) as q:
            for config.DATA["rate"] in (2, 3):
                config.DATA.pop("gone", None)
                assert q.submit(model.look).result() == model.look() | {"model": "loaded"}
    """
    run_script(tmp_path, source)


def test_small_data_is_compared_each_time_and_large_data_once(tmp_path):
    pytest.importorskip("pandas")
    data = """
        import numpy as np, pandas as pd
        SMALL, FRAME, BY_CLASS = np.zeros(3), pd.DataFrame({"x": [0]}), {int: [0]}
        LARGE, WORDS, SEEN = np.zeros(50_000), [0] * 50_000, {0}
        def small(frame=FRAME): return SMALL[0], frame.x[0], BY_CLASS[int][0], max(SEEN)
        def large(): return LARGE[0], WORDS[0]
    """
    write(tmp_path, data=data)
    source = """
        import callq, data
        data.LARGE[0] = data.WORDS[0] = 1
        with callq.TaskQueue(1) as q:
            for n in (0, 1, 2):
                data.SMALL[0] = data.FRAME.loc[0, "x"] = data.BY_CLASS[int][0] = n
                data.SEEN.add(n)
                assert q.submit(data.small).result() == (n, n, n, n)
            assert q.submit(data.large).result() == (1, 1)
            data.LARGE[0] = 2
            data.WORDS.insert(0, 2)
            assert q.submit(data.large).result() == (1, 2)
    """
    run_script(tmp_path, source)


def test_the_baselines_keep_nothing_alive_and_run_none_of_the_users_code(tmp_path):
    model = """
        import array, os
        class Net:
            def __init__(self): self.weights = array.array("d", [0] * 50_000)
            def __getattribute__(self, name):
                assert name == "weights" or "CALLQ_WORKER" in os.environ, name
                return object.__getattribute__(self, name)
        NET, MODELS = Net(), {"a": Net()}
        def size(): return len(NET.weights) + len(MODELS)
    """
    write(tmp_path, model=model, other="")
    source = """
        import callq, model, other, weakref
        with callq.TaskQueue(1) as q:
            assert q.submit(model.size).result() == 50_001
            references = [weakref.ref(each.weights) for each in (model.NET, model.MODELS["a"])]
            model.NET = model.MODELS = None
            assert [each() for each in references] == [None, None]
    """
    run_script(tmp_path, source)


def test_the_hook_shows_in_no_traceback(tmp_path):
    write(tmp_path, broken="1 / 0")
    said = run_script(tmp_path, "import callq, broken", check=False).stderr
    assert said.count("File ") == 2 and "ZeroDivisionError" in said


READERS = {
    "a dict that holds its own attributes": (
        "class Bag(dict):\n    def __init__(self): self.__dict__ = self\nBAG = Bag()",
        "config.BAG.a = 2",
        "BAG['a']",
    ),
    "a UserDict": ("D = collections.UserDict(a=1)", "config.D['a'] = 2", "D['a']"),
    "a view": ("D = {'a': 1}; V = types.MappingProxyType(D)", "config.D['a'] = 2", "V['a']"),
    "a deque's limit": (
        "D = collections.deque(maxlen=1)",
        "config.D = config.collections.deque(maxlen=2)",
        "D.maxlen",
    ),
    "a frame's method": (
        "import pandas; F = pandas.DataFrame({'a': [0]})",
        "config.F.loc[0, 'a'] = 1",
        "F['a'].add(1).sum()",
    ),
    "import_module": ("", "app.other.N = 2", "importlib.import_module('app.other').N"),
    "sys.modules": ("import app.other as _", "app.other.N = 2", "sys.modules['app.other'].N"),
}


@pytest.mark.parametrize("case", READERS)
def test_other_kinds_of_data_and_other_ways_to_read_them(tmp_path, case):
    definition, change, reading = READERS[case]
    pytest.importorskip("pandas") if "pandas" in definition else None
    imports = "import collections, importlib, sys, types"
    write(tmp_path, config=f"{imports}\n{definition}\ndef look(): return {reading}")
    write(tmp_path / "app", __init__="", other="N = 1")
    source = f"""
        import callq, config, app.other
        {change}
        with callq.TaskQueue(1) as q:
            assert q.submit(config.look).result() == 2
    """
    run_script(tmp_path, source)


def test_modules_that_import_each_other_agree_on_an_objects_changes(tmp_path):
    look = "\ndef look(): return SIZES['a']"
    write(tmp_path, a="SIZES = {'a': 1}\nimport b" + look, b="import a; SIZES = a.SIZES" + look)
    source = """
        import callq, a, b
        a.SIZES["a"] = 5
        for look in a.look, b.look:
            with callq.TaskQueue(1) as q:
                assert q.submit(look).result() == 5
    """
    run_script(tmp_path, source)


def test_a_workers_own_item_outlasts_a_new_dict_in_any_order(tmp_path):
    write(tmp_path, config="D = {'device': 'cpu', 'rate': 1}\ndef pick(): D['device'] = 'gpu'")
    source = """
        import callq, config
        with callq.TaskQueue(1, initializer=config.pick) as q:
            for config.D in {"device": "cpu", "rate": 2}, {"rate": 2, "device": "cpu"}:
                assert q.submit(lambda: config.D).result() == {"device": "gpu", "rate": 2}
    """
    run_script(tmp_path, source)


def test_an_import_sees_a_change_of_what_its_package_assigns_too(tmp_path):
    write(tmp_path, early="X = 1", other="import early")
    start, late = "from . import conf\nconf.N = 5", "from .conf import N\ndef look(): return N"
    write(tmp_path / "app", __init__=start, conf="N = 1", late=late)
    source = """
        import callq, early
        early.X = 2
        import other, app
        app.conf.N = 6
        import app.late
        with callq.TaskQueue(1) as q:
            assert q.submit(app.late.look).result() == 6
    """
    run_script(tmp_path, source)


def test_an_import_that_a_worker_cannot_repeat_is_named(tmp_path):
    cli = "import config, os\nconfig.RATE = 2\nassert 'CALLQ_WORKER' not in os.environ"
    write(tmp_path, config=CONFIG, cli=cli)
    source = """
        import callq, cli, config
        with callq.TaskQueue(1) as q:
            print(q.submit(config.double).exception())
    """
    assert run_script(tmp_path, source).stdout.startswith("a worker must import 'cli', since")


def test_a_project_below_a_folder_named_as_callqs_backends_is_the_users(tmp_path):
    write(project := tmp_path / "callq_backends", config=CONFIG)
    source = """
        import callq, config
        config.RATE = 2
        with callq.TaskQueue(1) as q:
            print(q.submit(config.double).result())
    """
    assert run_script(project, source).stdout == "4\n"
