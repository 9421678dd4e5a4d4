"""Globals that libraries find through strings, draw from, compile or print with."""

import sys

import pytest
from pipeline.workspace import build

from callq.shipping.objects import strings

pytestmark = pytest.mark.slow

IMPORTS = "import duckdb, pandas as pd, statsmodels.formula.api as smf\n"
NAMED = """
CUTOFF, RATES, TABLE, FORMULA = $, pd.DataFrame({"r": [$]}), "RATES", "y ~ 0 + dose(x)"
DATA = pd.DataFrame({"x": [1, 2], "y": [1, 2]})
def dose(x): return x / $
def slope(formula): return round(smf.ols(formula, DATA).fit().params.iloc[0])
def by_query(): return int(DATA.query("x >= @CUTOFF").x.min())
def by_sql(): return duckdb.sql(f"select r from {TABLE}").fetchall()[0][0]
def by_global(): return slope(FORMULA)
"""
TARGETS = """
pipe.target(by_query), pipe.target(by_sql), pipe.target(by_global)
pipe.target(name="by_argument")(lambda: slope("y ~ dose(x) - 1"))
pipe.target(name="formula")(lambda: "y ~ dose" + "(x) + 0".strip())
pipe.target(name="by_input")(lambda formula: slope(formula))
"""


@pytest.mark.parametrize("where", ["module", "script"])
def test_globals_named_in_strings_are_tracked_and_sent(project, queue, where):
    for number in "12":
        source = IMPORTS + NAMED.replace("$", number)
        project.write(models=source)
        project.write(flow=(source if where == "script" else "from models import *") + TARGETS)
        pipe = project.load_as_script()
        built = [name for name in pipe.make(executor=queue).built if name != "formula"]
        assert [pipe.read(name) for name in built] == [int(number)] * 5
        assert pipe.outdated() == {}


@pytest.mark.parametrize(
    ("body", "found"),
    [
        ("return 'x > @LIMIT and y < @settings.most'", ["LIMIT", "settings.most"]),
        ("return f'y ~ {column} + dose(x)'", ["dose"]),
        ("return 'SELECT dose FROM \"RATES\" a, LIMIT'", ["LIMIT", "RATES"]),
        ("return pd.eval('LIMIT + 1')", ["LIMIT"]),
        ("'y ~ dose(x), from RATES'", []),
        ("return 'no dose over LIMIT from RATES, mail@LIMIT.org, ~/dose'", []),
        ("return {'dose': 'y ~ x'}", []),
        ("RATES = 1; return 'select * from RATES'", []),
    ],
)
def test_a_word_counts_only_where_a_library_would_look_it_up(body, found):
    namespace = {"LIMIT": [1], "RATES": [], "settings": sys, "dose": len}
    exec(f"def function(column):\n    {body}", namespace)
    assert [".".join(name) for name in strings.named_globals(namespace["function"])] == found


GENERATORS = """
import random, numpy as np
rng, OLD, HELD = np.random.default_rng(42), np.random.RandomState(42), {"plain": random.Random(42)}
def draw(normal=rng.normal):
    return rng.random(), normal(), rng.spawn(1)[0].random(), OLD.rand(), HELD["plain"].random()
"""


@pytest.mark.parametrize("where", ["module", "script"])
def test_each_task_has_its_own_stream_from_a_global_generator(project, queue, where):
    top = GENERATORS if where == "script" else "from noise import draw\n"
    project.write(
        noise=GENERATORS, flow=top + "pipe.target(name='a', map={'n': range(4)})(lambda n: draw())"
    )
    pipe = project.load_as_script()
    pipe.make(executor=queue)
    first = pipe.read("a")
    assert len({number for row in first for number in row}) == 20
    for options in ({"max_workers": 0}, {"max_workers": 2, "backend": "thread"}):
        pipe.make(force=True, **options)
        assert (pipe.read("a"), pipe.outdated()) == (first, {})
    project.edit("flow" if where == "script" else "noise", "rng(42)", "rng(43)")
    pipe = project.load_as_script()
    assert build(pipe) == ["a"]
    assert pipe.read("a")[0][0] != first[0][0] and pipe.read("a")[0][3:] == first[0][3:]


def test_torch_is_seeded_for_each_task_after_a_module_has_seeded_it(project):
    pytest.importorskip("torch")
    project.write(
        net="import torch\ntorch.manual_seed(0)\nOWN = torch.Generator().manual_seed(0)\n"
        "def draw(): return torch.rand(1).item(), torch.rand(1, generator=OWN).item()",
        flow="import net\npipe.target(name='a', map={'n': range(4)})(lambda n: net.draw())",
    )
    pipe = project.load()
    pipe.make(max_workers=2)
    first = pipe.read("a")
    build(pipe, force=True)
    assert pipe.read("a") == first and len({x for row in first for x in row}) == 8


JITTED = """
import numba
SCALE = 10
@numba.njit
def inner(x): return x * SCALE
@numba.njit("int64(int64)")
def fixed(x): return x
@numba.vectorize
def each(x): return x
@numba.njit
def step(x): return step(x - 1) if x > 1 else inner(x)
def result(): return int(each(fixed(step(3))))
"""


@pytest.mark.parametrize("where", ["module", "script"])
def test_a_jitted_helper_counts_by_its_code(project, where):
    top = JITTED if where == "script" else "from fast import result\n"
    project.write(fast=JITTED, flow=top + "pipe.target(name='a')(lambda: result())")
    assert project.run() == [["a"], {"a": "10"}]
    assert project.callq("outdated", "flow.py")[0] == ""
    project.edit("flow" if where == "script" else "fast", "* SCALE", "+ SCALE")
    assert project.run() == [["a"], {"a": "11"}]


@pytest.mark.parametrize("where", ["module", "script", "inline"])
def test_a_global_that_was_compiled_in_is_not_stale(project, queue, where):
    source = JITTED.replace("each(fixed(step(3)))", "step(1)").replace("step(x - 1)", "0")
    top = source if where == "script" else "from compiled import result\n"
    project.write(compiled=source, flow=top + "pipe.target(name='a')(lambda: result())")
    pipe = project.load_as_script()
    for scale in (10, 20):
        sys.modules["unlisted" if where == "script" else "compiled"].SCALE = scale
        pipe.make(**{"max_workers": 0} if where == "inline" else {"executor": queue})
        assert pipe.read("a") == scale


def test_a_global_console_or_logger_prints_and_reruns_nothing(project):
    project.write(
        flow="""
            import rich.console
            from loguru import logger
            console = rich.console.Console(stderr=True)
            @pipe.target
            def chatty():
                console.print("[bold]hello[/bold]")
                logger.info("again")"""
    )
    errors = project.python("flow.py")[1]
    assert "hello" in errors and "again" in errors
    assert project.callq("outdated", "flow.py")[0] == ""
