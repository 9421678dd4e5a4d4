"""Inputs that leave no plain trace: permissions, copies of the environment, settings and state."""

import os
import re
import shutil
import sys
from datetime import date, datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from pipeline.reads import targets
from pipeline.workspace import build

import callq
from callq.pipeline import building

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("workers", [1, 0], ids=["traced", "inline"])
def test_permissions_count_only_where_asked_for_and_survive_a_copy(
    project, workers, tmp_path_factory
):
    asks = {"tests": "os.access('x', os.X_OK)", "mode": "os.stat('x').st_mode"}
    reads = {"reads": "pathlib.Path('x').exists() and pathlib.Path('x').read_text()"}
    project.write(flow="import os, pathlib\n" + targets(asks | reads))
    Path("x").write_text("1")
    pipe = project.load()
    pipe.make(max_workers=workers)
    assert "looked at the execute permission of x" in pipe.log("tests")
    copy = type(project)(tmp_path_factory.mktemp("copy") / "project")
    shutil.copytree(project.folder, copy.folder, copy_function=shutil.copy)
    assert copy.callq("outdated", "flow.py")[0] == "mode: file `x` changed\n"  # Its time has.
    os.chmod("x", 0o400)
    assert pipe.outdated() == {"mode": "the mode of `x` changed"}
    os.chmod("x", 0o700)
    assert list(pipe.outdated()) == list(asks)


ENVIRONMENT = """
import os, subprocess
from os import environ
WHOLE = os.environ
def ours(variables): return [x for x in variables if x.startswith("APP_")]
"""
WALKS = {
    "loop": "ours(os.environ)",
    "alias": "ours(WHOLE)",
    "items": "[x for x in environ.items() if 'APP_' in x[0]]",
    "copy": "dict(os.environ).get('APP_' + 'mode'.upper())",
    "for_a_command": "subprocess.call('true', env={**environ, 'LANG': 'C'})",
}


def test_a_walk_or_a_copy_counts_every_variable_but_the_listed_ones(project, monkeypatch):
    project.write(flow=ENVIRONMENT + targets(WALKS))
    pipe = project.load()
    build(pipe)
    for name in ("SSH_CONNECTION", "OMP_NUM_THREADS", "SHLVL"):
        monkeypatch.setenv(name, "7")
    assert pipe.outdated() == {}
    monkeypatch.setenv("APP_MODE", "fast")
    assert pipe.outdated() == dict.fromkeys(WALKS, "the environment changed")


def test_a_variable_that_a_commands_script_mentions_counts(project, tracing, monkeypatch):
    scripts = {
        "shell": "subprocess.check_output('./tool', text=True)",
        "python": "subprocess.check_output([sys.executable, 'tool.py'], text=True)",
    }
    project.write(
        tool="import os; print(os.environ.get('SITE'), os.getenv('YEAR'))",
        flow="import subprocess, sys\n" + targets(scripts),
    )
    Path("tool").write_text("#!/bin/sh\ncd $PWD; echo ${SITE:-None} $YEAR")
    os.chmod("tool", 0o755)
    pipe = project.load()
    pipe.make(max_workers=1)
    for name in ("PWD", "UNRELATED"):
        monkeypatch.setenv(name, str(project.folder))
    assert pipe.outdated() == {}
    monkeypatch.setenv("YEAR", "1999")
    assert pipe.outdated() == dict.fromkeys(scripts, "environment variable `YEAR` changed")


def test_a_computed_pattern_that_matched_nothing_counts_beside_a_literal_one(project, tracing):
    project.write(
        flow="""
            import contextlib, duckdb, polars
            def rows(pattern):
                with contextlib.suppress(polars.exceptions.PolarsError, OSError):
                    return polars.read_csv(pattern).height
                return 0
            def files(pattern): return len(duckdb.execute("from glob(?)", [pattern]).fetchall())
            pipe.target(name="literal")(lambda: rows("d/*.csv") + rows("d/*.txt"))
            pipe.target(name="computed")(lambda: rows("d/*.csv") + rows("vst.*/d"[::-1]))
            pipe.target(name="in_sql")(lambda: rows("d/*.csv") + files("vst.*/d"[::-1]))"""
    )
    Path("d").mkdir()
    pipe = project.load()
    Path("d/a.csv").write_text("x\n1\n")
    pipe.make(max_workers=1)
    assert pipe.outdated() == {}
    Path("d/b.tsv").write_text("x\n1\n")
    assert pipe.make(max_workers=1).built == ["computed", "in_sql"]
    assert (pipe.read("computed"), pipe.read("in_sql")) == (2, 2)
    Path("d/c.txt").write_text("x\n1\n")
    assert "literal" in pipe.outdated()


SETTINGS = """
import decimal, matplotlib, numpy as np, pandas as pd, sklearn
from decimal import Decimal
def configure(on):
    decimal.getcontext().prec = 3 if on else 28
    matplotlib.rcParams["font.size"] = 30 if on else 10
    np.seterr(divide="raise" if on else "warn")
    pd.set_option("compute.use_numexpr", not on)
    sklearn.set_config(transform_output="pandas" if on else "default")
pipe.target(name="meddler")(lambda: configure(True))
pipe.target(name="digits")(lambda: len(str(Decimal(1) / 3)))
pipe.target(name="font")(lambda: matplotlib.rcParams["font.size"])
pipe.target(name="errors")(lambda: np.geterr()["divide"])
pipe.target(name="option")(lambda: pd.get_option("compute.use_numexpr"))
pipe.target(name="output")(lambda: sklearn.get_config()["transform_output"])
pipe.target(name="plain")(lambda: 1)
"""


@pytest.mark.parametrize("workers", [1, 0])
def test_a_task_has_the_callers_settings_and_leaves_none_behind(project, workers):
    project.write(flow=SETTINGS)
    pipe, names = project.load_as_script(), ["digits", "font", "errors", "option", "output"]
    script = sys.modules["unlisted"]
    pipe.make(max_workers=workers)
    assert [pipe.read(name) for name in names] == [30, 10, "warn", True, "default"]
    with script.pd.option_context("display.max_rows", 5):
        assert pipe.outdated() == {}
    script.configure(True)
    try:
        assert pipe.outdated()["digits"] == "the settings of `decimal` changed"
        assert pipe.make(max_workers=workers).skipped == ["plain"]
        assert [pipe.read(name) for name in names] == [5, 30, "raise", False, "pandas"]
    finally:
        script.configure(False)


def test_a_task_has_the_default_dtype_that_its_script_chose(project):
    pytest.importorskip("torch")
    top = "import torch\ntorch.set_default_dtype(torch.float64)\n"
    project.write(flow=top + targets({"a": "torch.ones(1).element_size()"}))
    assert project.run() == [["a"], {"a": "8"}]


def test_the_command_line_counts_for_a_target_that_reads_it(pipe, queue, monkeypatch):
    pipe.target(name="words")(lambda: sys.argv[1:])
    pipe.target(name="plain")(lambda: 1)
    monkeypatch.setattr(sys, "argv", ["flow.py", "--fast"])
    pipe.make(executor=queue)
    monkeypatch.setattr(sys, "argv", ["flow.py", "--slow"])
    assert pipe.outdated() == {"words": "the command line changed"}
    pipe.make(executor=queue)
    assert pipe.read("words") == ["--slow"]


def test_a_target_that_asks_for_today_reruns_on_another_day(pipe, monkeypatch):
    pipe.target(name="dated")(lambda: date.today().year)
    pipe.target(name="labelled", ignore="date")(lambda: date.today().year)
    monkeypatch.setattr(building.project, "date", SimpleNamespace(today=lambda: date(2001, 1, 1)))
    assert (build(pipe), build(pipe)) == (["dated", "labelled"], [])
    monkeypatch.undo()
    assert pipe.outdated() == {"dated": "the date changed"}


@pytest.mark.parametrize(
    "year", [lambda: datetime.now().date().year, lambda: str(np.datetime64("today"))[:4]]
)
def test_so_does_one_that_asks_in_other_words(pipe, monkeypatch, year):
    pipe.target(name="dated")(year)
    monkeypatch.setattr(building.project, "date", SimpleNamespace(today=lambda: date(2001, 1, 1)))
    build(pipe)
    monkeypatch.undo()
    assert pipe.outdated() == {"dated": "the date changed"}


def test_code_that_a_library_is_given_by_name_counts(project):
    imported = "pydantic.TypeAdapter(pydantic.ImportString).validate_python"
    given = {"spelled": "'models:Net'", "configured": "json.loads(SETTINGS.read_text())['net']"}
    project.write(
        models="class Net: size = 1\ndef spare(): return 7",
        flow="import json, pathlib, pydantic\nSETTINGS = pathlib.Path('settings.json')\n"
        + targets({name: f"{imported}({text}).size" for name, text in given.items()}),
    )
    Path("settings.json").write_text('{"net": "models.Net"}')
    project.run()
    project.edit("models", "7", "8")
    assert project.load().outdated() == {}
    project.edit("models", "1", "2")
    assert project.run() == [list(given), dict.fromkeys(given, "2")]


def test_a_data_frames_accessor_counts_as_code(project):
    project.write(
        extras="""
            import pandas, polars
            @pandas.api.extensions.register_dataframe_accessor("geo")
            @polars.api.register_dataframe_namespace("geo")
            class Geo:
                def __init__(self, frame): pass
                def north(self): return 1""",
        flow="import extras, pandas, polars\n"
        + targets({x[:2]: f"{x}.DataFrame().geo.north()" for x in ("pandas", "polars")})
        + targets({"other": "0"}),
    )
    assert project.run()[1] == {"pa": "1", "po": "1", "other": "0"}
    project.edit("extras", "1", "2")
    assert project.run() == [["pa", "po"], {"pa": "2", "po": "2", "other": "0"}]


def test_state_that_is_filled_bit_by_bit_or_from_a_listing_is_not_stale(project):
    project.write(
        flow="""
            import os, pathlib
            @pipe.target(cross={"name": ["a", "b"], "n": [1, 2]})
            def text(name, n):
                cache = vars(callq.current().state).setdefault("cache", {})
                if name not in cache: cache[name] = pathlib.Path(name).read_text()
                return cache[name] * n
            @pipe.target
            def count():
                state = callq.current().state
                if not hasattr(state, "names"): state.names = os.listdir("d")
                return len(state.names)"""
    )
    Path("a").write_text("a")
    Path("d").mkdir()
    pipe = project.load()
    with callq.TaskQueue(1) as queue:
        for count, text in enumerate("xy", 1):
            Path("b").write_text(text)
            Path("d", text).touch()
            pipe.make(executor=queue)
            assert (pipe.read("text")[2:], pipe.read("count")) == ([text, text * 2], count)
            assert pipe.outdated() == {}


def test_state_from_a_set_up_cannot_be_vouched_for_unless_it_is_ignored(pipe):
    pipe.target(name="uses")(lambda: callq.current().state.model)
    pipe.target(name="trusts", ignore="state")(lambda: callq.current().state.model)
    pipe.target(name="other")(lambda: hasattr(callq.current().state, "table"))
    with callq.TaskQueue(1) as queue:
        queue.setup(lambda: setattr(callq.current().state, "model", 1)).result()
        pipe.make(executor=queue)
    assert list(pipe.outdated()) == ["uses"] and "`state.model`" in pipe.outdated()["uses"]


BUILT_BY_LIBRARIES = """
import ctypes
from sqlalchemy import ForeignKey, orm
class Base(orm.DeclarativeBase): pass
class User(Base):
    __tablename__ = "users"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    posts = orm.relationship("Post", backref="author")
class Post(Base):
    __tablename__ = "posts"
    id: orm.Mapped[int] = orm.mapped_column(ForeignKey("users.id"), primary_key=True)
class Node(ctypes.Structure): pass
Node._fields_ = [
    ("next", ctypes.POINTER(Node)), ("visit", ctypes.CFUNCTYPE(None)), ("xs", ctypes.c_int64 * 2)
]
"""
USES = targets({"size": "ctypes.sizeof(Node)", "user": "Post(author=User(id=7)).author.id"})


def test_a_scripts_class_that_a_library_builds_is_refused_with_the_remedy(project):
    project.write(flow=BUILT_BY_LIBRARIES + USES)
    report = project.load_as_script().make(max_workers=1, keep_going=True)
    assert report.failed == ["size", "user"]
    for name, failure in zip(["Node", "(User|Post|Base)"], report.failures, strict=True):
        assert re.search(f"class {name} is built by .* move it to a module", str(failure.error))


def test_such_a_class_works_from_a_module(project):
    project.write(models=BUILT_BY_LIBRARIES, flow="from models import *\n" + USES)
    pipe = project.load_as_script()
    pipe.make(max_workers=1)
    assert (pipe.read("size"), build(pipe, "size")) == (32, [])
    assert pipe.read("user") == 7 and "is built by SQLAlchemy" in pipe.outdated()["user"]
    assert build(pipe) == build(pipe) == ["user"]
    project.edit("models", "* 2", "* 3")
    pipe = project.load_as_script()
    assert (build(pipe, "size"), pipe.read("size")) == (["size"], 40)
