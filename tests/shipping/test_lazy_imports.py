"""A script's `lazy import`. The sources are text, which older Pythons need not parse."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Runs source in one set of globals, beside a package that nothing has imported."""
    (tmp_path / "idle").mkdir()
    for name, source in {
        "__init__": "",
        "one": "X = 1\nITEMS = []",
        "two": "X = 2",
        "reader": "lazy from idle.one import ITEMS\ndef count(): return len(ITEMS)",
    }.items():
        (tmp_path / "idle" / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    scope = {"__name__": "script"}
    yield lambda source: exec(source, scope) or scope.get("task")
    for name in [name for name in sys.modules if name.partition(".")[0] == "idle"]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("statement", "expression"),
    [
        ("import idle.one", "idle.one.X"),
        ("import idle.one as one", "one.X"),
        ("from idle import one", "one.X"),
        ("from idle.one import X as Y", "Y"),
    ],
)
def test_a_task_can_use_it_and_others_stay_lazy(script, make, statement, expression):
    task = script(f"lazy {statement}\nlazy from idle.two import X\ntask = lambda: {expression}")
    assert make().submit(task).result() == 1
    assert "idle.two" not in sys.modules


def test_a_worker_follows_the_name_to_a_later_import(script, make):
    q, task = make(), script("task = lambda: X")
    for value, module in [(1, "one"), (2, "two"), (1, "one")]:
        script(f"lazy from idle.{module} import X")
        assert q.submit(task).result() == value


@pytest.mark.parametrize("statement", ["import absent as name", "from absent import name"])
def test_one_that_fails_does_so_only_where_it_is_reached(script, make, statement):
    task = script(f"lazy {statement}\ndef task(use: name): return use and name")
    q = make()
    assert q.submit(task, False).result() is False
    with pytest.raises(ModuleNotFoundError, match="absent"):
        q.submit(task, True).result()


def test_an_edit_reaches_a_module_that_imports_the_object_lazily(script, make):
    task = script("from idle.reader import count as task\nfrom idle.one import ITEMS")
    script("ITEMS.append(1)")
    assert make().submit(task).result() == 1
