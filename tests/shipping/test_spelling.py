"""What a task sees depends on values, and never on how the program that made them is written."""

import importlib
import itertools
import sys
import textwrap

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from shipping.test_other_modules import write
from support import run_script

import callq

CONFIG = """
import os
RATE = {default}
SLOT, PID = os.getenv("SLOT", "cpu"), os.getpid()
SIZES = {{"low": {default}, "pid": os.getpid()}}
class Options:
    level = {default}
class Settings:
    def __init__(self): self.depth, self.pid = {default}, os.getpid()
    def deepen(self, depth): self.depth = depth
settings = Settings()
def set_rate(rate):
    global RATE
    RATE = rate
def set_low(low): SIZES["low"] = low
def look():
    own = SLOT, {{PID, SIZES["pid"], settings.pid}} == {{os.getpid()}}
    return RATE, SIZES["low"], Options.level, settings.depth, own
"""
SPELLINGS = [
    [
        "config.RATE = 5",
        "config.RATE  = 5",
        "x = config.RATE = 5",
        "setattr(config, 'RA' + 'TE', 5)",
        "vars(config).update(RATE=5)",
        "config.set_rate(5)",
        "def tune(cfg): cfg.RATE = 5\ntune(config)",
        "exec('RATE = 5', vars(config))",
        "mock.patch.object(config, 'RATE', 5).start()",
        "for config.RATE in [5]: pass",
    ],
    [
        "config.SIZES['low'] = 6",
        "config.SIZES |= {'low': 6}",
        "config.SIZES = {**config.SIZES, 'low': 6}",
        "sizes = config.SIZES; sizes.update(low=6)",
        "operator.setitem(config.SIZES, 'low', 6)",
        "config.set_low(6)",
    ],
    ["config.Options.level = 7", "cls = config.Options; setattr(cls, 'level', 7)"],
    [
        "config.settings.depth = 8",
        "config.settings.deepen(8)",
        "vars(config.settings)['depth'] = 8",
        "config.settings = copy.copy(config.settings); config.settings.depth = 8",
    ],
]
NOISE = [
    "",
    "# config.SLOT = 'cpu'; import callq",
    "'config.PID = 0'",
    "def override(k, v): setattr(config, k, v)",
    "if False: config.SLOT = config.PID = None",
    "count = len(config.SIZES)",
]
DEAD_CODE = [
    "",
    "def reset():\n    global RATE, SLOT\n    RATE = SLOT = 1",
    "def empty(): SIZES.clear(); settings.depth = Options.level = 0",
    "# global RATE",
]
TASKS = ["config.look", "lambda: config.look()", "lambda: getattr(config, 'lo' + 'ok')()"]
_numbers = itertools.count()


@pytest.fixture
def queue(make, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    before = set(sys.modules)
    yield make(env={"SLOT": "cuda:1"})
    for name in set(sys.modules) - before:
        if name.startswith("spelled"):
            del sys.modules[name]


@pytest.mark.slow
@settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    default=st.sampled_from(["60", "6 * 10", "int('60')"]),
    dead=st.sampled_from(DEAD_CODE),
    changes=st.tuples(*map(st.sampled_from, SPELLINGS)).flatmap(st.permutations),
    noise=st.lists(st.sampled_from(NOISE), min_size=4, max_size=4),
    task=st.sampled_from(TASKS),
    is_used_first=st.booleans(),
)
def test_every_spelling_gives_one_result(
    queue, tmp_path, default, dead, changes, noise, task, is_used_first
):
    name = f"spelled{next(_numbers)}"
    write(tmp_path, **{name: CONFIG.format(default=default) + dead})
    importlib.invalidate_caches()
    queue.submit(importlib.invalidate_caches).result()
    script = {"__name__": "script"}
    exec(f"import copy, operator, {name} as config\nfrom unittest import mock", script)
    if is_used_first:
        assert queue.submit(eval(task, script)).result() == (60, 60, 60, 60, ("cuda:1", True))
    exec("\n".join(itertools.chain(*zip(noise, changes, strict=True))), script)
    assert queue.submit(eval(task, script)).result() == (5, 6, 7, 8, ("cuda:1", True))


STARTS = {
    "a global": "ON = False\ndef use():\n    global ON\n    ON or start()\n    ON = True",
    "an item": "S = {'ready': False}\ndef use(): S['ready'] or start(); S['ready'] = True",
    "a new item": "_state = {}\ndef use(k='a'): k in _state or start(); _state[k if k else 0] = 1",
    "a set": "DONE = set()\ndef use(): 'x' in DONE or start(); DONE.add('x')",
    "a list": "DONE = []\ndef use(): DONE or start(); DONE.append(1)",
    "a count": "S = {'n': 0}\ndef use(): S['n'] or start(); S['n'] += 1",
    "a nested item": "S = {1: {2: []}}\ndef use(): S[1][2] or start(); S[1][2].append(1)",
    "an item of a UserDict": """
        from collections import UserDict
        S = UserDict(ready=False)
        def use(): S["ready"] or start(); S["ready"] = True""",
    "an attribute": """
        class Model:
            def __init__(self): self.loaded = False
            def load(self): self.loaded or start(); self.loaded = True
        model = Model()
        def use(): model.load()""",
    "an item of self": """
        class Model:
            def __init__(self): self.parts = {}
            def load(me): me.parts or start(); me.parts.setdefault("a", 1)
        model = Model()
        def use(): model.load()""",
    "a class's": """
        class Model:
            seen = set()
            def load(self): self.seen or start(); self.seen.add(1)
        def use(): Model().load()""",
    "another module's, by another name": """
        from flags import DONE as D
        def use(): D or start(); D.add(1)""",
    "another module's global": """
        import flags
        def use(): flags.READY or start(); flags.READY = True""",
}


def test_a_flag_that_the_task_sets_is_the_workers_own(tmp_path):
    start = "import os\ndef start(): os.environ[__name__] = str(os.getpid())\n"
    look = "\ndef task(): use(); return os.getenv(__name__) == str(os.getpid())"
    modules = {f"m{n}": start + textwrap.dedent(x) + look for n, x in enumerate(STARTS.values())}
    write(tmp_path, flags="DONE, READY = set(), False", **modules)
    source = f"""
        import callq, importlib
        with callq.TaskQueue(1) as q:
            for name, title in zip({list(modules)}, {list(STARTS)}):
                module = importlib.import_module(name)
                assert module.task() and q.submit(module.task).result(), title
    """
    run_script(tmp_path, source)


SERVICE = """
STATE = {"ready": False, "level": 0}
class Service:
    def __init__(self): self.rate, self.loaded = 1, False
    def tune(self, rate): self.rate = rate
    def retune(self): self.tune(0)
    def run(self):
        was, self.loaded = self.loaded, True
        return was, self.rate
service = Service()
def peek(): return STATE["ready"]
def use():
    was, STATE["ready"] = STATE["ready"], True
    return was, STATE["level"], service.run()
"""


def test_only_the_part_that_named_code_stores_to_is_held_back(tmp_path):
    write(tmp_path, app=SERVICE)
    source = """
        import app, callq, logging
        logging.basicConfig(level=logging.DEBUG)
        app.use(), app.service.tune(3), app.STATE.update(level=2)
        with callq.TaskQueue(1) as q:
            assert q.submit(app.peek).result() is True
            assert q.submit(app.use).result() == (False, 2, (False, 3))
            assert q.submit(lambda: app.use()).result() == (True, 2, (True, 3))
    """
    said = run_script(tmp_path, source).stderr
    assert "app.STATE['ready'] stays each worker's own" in said and "app.service.loaded" in said


def test_a_resources_method_has_later_changes_and_its_own_flags(tmp_path):
    model = """
        import config
        WARM = []
        class Model:
            def predict(self):
                was = list(WARM)
                WARM.append(1)
                return config.RATE, was
        LOADED = None
        def load():
            global LOADED
            LOADED = Model()
        def rate(): return LOADED.predict()[0]
    """
    write(tmp_path, config="RATE = 1", model=model)
    source = """
        import callq, config, model
        with callq.TaskQueue(1, initializer=model.load) as q:
            handle = q.resource(model.Model)
            model.Model().predict()
            config.RATE = 2
            assert q.submit(handle.predict).result() == (2, [])
            config.RATE = 3
            assert q.submit(model.rate).result() == 3
    """
    run_script(tmp_path, source)


def test_a_key_travels_only_with_the_tasks_that_read_it(tmp_path, monkeypatch):
    sdk = "KEY = OTHER = None\ndef login():\n    global KEY\n    KEY = 'hunter' + '2'\n"
    write(tmp_path, spelled_sdk=sdk + "def key(): return KEY\ndef other(): return OTHER")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(
        sys.modules, "spelled_sdk", module := importlib.import_module("spelled_sdk")
    )
    module.login()
    with callq.TaskQueue(1) as q:
        assert q.submit(module.key).result() == "hunter2"
        pack = q._client.sender.pack_call
        assert "hunter2" in repr(pack(module.key, (), {}))
        assert "hunter2" not in repr([pack(module.other, (), {}), pack(pow, (2, 8), {})])


@pytest.mark.parametrize(
    "text", ["ask @KEY about it", "about ~ five of KEY", "please select one from KEY", "KEY"]
)
def test_a_message_that_mentions_a_global_does_not_send_it(make, text):
    script = {"__name__": "script", "KEY": ["hunter2"]}
    exec(f"def task(model=None): return model and model.eval(), {text!r}", script)
    assert "hunter2" not in repr(make()._client.sender.pack_call(script["task"], (), {}))
