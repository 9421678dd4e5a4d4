"""Living with a pipeline: branches one by one, failures that are skipped, debugging and the log."""

import os
import random
import time
import warnings
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from pipeline.workspace import build
from support import slow

import callq
from callq.pipeline import BuildFailed, DefinitionError, NotBuilt, OutdatedWarning


@pytest.mark.slow
def test_each_branch_has_a_record_whatever_became_of_the_others(pipe):
    pd = pytest.importorskip("pandas")

    @pipe.target(cross={"how": ["fine", "raise", "exit", "hang"], "n": [7]}, timeout=3)
    def fit(how, n):
        warnings.warn(f"careful with {how}", stacklevel=1)
        if how == "raise":
            raise KeyError(n)
        return {"fine": lambda: n, "exit": lambda: os._exit(1), "hang": lambda: time.sleep(99)}[
            how
        ]()

    pipe.target(name="below", map="fit")(lambda fit: fit + 1)
    assert [each.status for each in pipe.branches("fit")] == ["cancel"] * 4
    with pytest.warns(UserWarning, match="careful"):
        pipe.make(max_workers=2, keep_going=True)
    fine, raised, *_ = branches = pipe.branches("fit")
    assert (fine.inputs, fine.value, fine.error) == ({"how": "fine", "n": 7}, 7, None)
    assert fine.warnings == ["careful with fine"] and fine.seconds > 0
    assert (type(raised.error), raised.error.args, raised.value) == (KeyError, (7,), None)
    assert list(pd.DataFrame(branches).status) == ["success", "error", "crash", "timeout"]
    assert [each.value for each in pipe.branches("below")] == [8, None, None, None]
    with pytest.raises(NotBuilt, match="`branches` has those that succeeded"):
        pipe.read("fit")


def test_outdated_branches_come_with_a_warning(project):
    project.write(
        flow="@pipe.target\ndef n(): return [1, 2]\n@pipe.target(map='n')\ndef a(n): return n * 10"
    )
    with pytest.raises(NotBuilt, match="needs `n`"):
        project.load().branches("a")
    build(project.load())
    project.edit("flow", "[1, 2]", "[3]")
    with pytest.warns(OutdatedWarning, match="upstream `n`"):
        assert [each.value for each in project.load().branches("a")] == [10, 20]


def test_failed_branches_can_be_skipped_and_are_tried_again(pipe, tmp_path):
    broken = tmp_path / "broken"
    broken.write_text("2")

    @pipe.target(map={"n": [1, 2, 3]}, on_error="skip", ignore=broken)
    def fit(n):
        assert str(n) not in broken.read_text()
        return n

    pipe.target(name="each", map="fit")(lambda fit: fit * 10)
    pipe.target(name="paired", map=("each", {"tag": list("abc")}))(lambda each, tag: f"{tag}{each}")
    pipe.target(name="total")(lambda each: sum(each))
    with pytest.raises(BuildFailed, match="`fit` failed for n=2") as info:
        build(pipe)
    assert (info.value.report.built, info.value.report.blocked) == (["each", "paired", "total"], [])
    assert [pipe.read(x) for x in ("fit", "paired", "total")] == [[1, 3], ["a10", "c30"], 40]
    assert "failed" in pipe.outdated()["fit"]
    again = pipe.make(max_workers=0, keep_going=True)
    assert (again.built, again.failed) == ([], ["fit"])
    broken.write_text("")
    assert (build(pipe), pipe.read("total")) == (["fit", "each", "paired", "total"], 60)
    broken.write_text("123")
    report = pipe.make(max_workers=0, keep_going=True, force=True)
    assert report.blocked == ["each", "paired", "total"]


def test_literal_values_name_no_target_and_only_new_ones_run(project):
    project.write(
        flow="""
            def double(x): return 2 * x
            @pipe.target
            def rate(): return 1 / 0
            @pipe.target(cross={"rate": [0.5, 1], "how": (f for f in [double, abs])})
            def fit(rate, how):
                with open("log", "a") as log: log.write("x")
                return how(rate)"""
    )
    assert build(project.load(), "fit") == ["fit"]
    project.edit("flow", "[0.5, 1]", "[0.5, 1, 2]")
    assert project.load().outdated("fit") == {"fit": "it has a new branch"}
    project.edit("flow", "2 * x", "3 * x")
    pipe = project.load()
    build(pipe, "fit")
    assert (pipe.read("fit"), Path("log").read_text()) == ([1.5, 0.5, 3, 1, 6, 2], "x" * 8)


ROWS = [{"n": 1, "rate": 0.5}, {"n": 2, "rate": 1.5}]


@pytest.mark.parametrize(
    ("library", "make_value", "elements"),
    [
        ("builtins", lambda _: {"a": 1, "b": 2}, [("a", 1), ("b", 2)]),
        slow("pandas", lambda pd: pd.DataFrame(ROWS, index=[5, 9]), ROWS),
        slow("pandas", lambda pd: pd.DataFrame(ROWS).set_index("n"), ROWS),
        slow("polars", lambda pl: pl.DataFrame(ROWS), ROWS),
        slow("pyarrow", lambda pa: pa.Table.from_pylist(ROWS), ROWS),
        slow("pandas", lambda pd: pd.Series([3, 4], index=["x", "y"]), [3, 4]),
    ],
    ids=["dict", "pandas", "labelled", "polars", "arrow", "series"],
)
def test_branching_over_items_and_rows(pipe, library, make_value, elements):
    value = make_value(pytest.importorskip(library))
    pipe.target(name="source")(lambda: value)
    pipe.target(name="stored", map="source")(lambda source: source)
    pipe.target(name="literal", map={"each": value})(lambda each: each)
    build(pipe)
    assert repr(pipe.read("stored")) == repr(pipe.read("literal")) == repr(elements)


@pytest.mark.slow
def test_debug_repeats_a_failure_with_its_seed_and_its_frames(pipe):
    pipe.target(name="scale")(lambda: 10)
    pipe.target(name="n")(lambda: np.array([2, 0, 5]))
    rng = np.random.default_rng(1)

    @pipe.target(map="n")
    def fit(n, scale):
        drawn = random.random(), rng.random(), callq.current().seed
        return scale // int(n), drawn

    pipe.make(max_workers=1, keep_going=True)
    before = {path: path.read_bytes() for path in pipe.store.rglob("*") if path.is_file()}
    with pytest.raises(ZeroDivisionError) as info:
        pipe.debug("fit")
    assert set(info.traceback[-1].locals) >= {"n", "scale", "drawn"}
    assert pipe.debug("fit", n=5) == pipe.branches("fit")[2].value
    assert pipe.debug("fit", n=3, scale=30)[0] == pipe.debug("scale") == 10
    with pytest.raises(DefinitionError, match="no parameter `m`"):
        pipe.debug("fit", m=1)
    assert before == {path: path.read_bytes() for path in pipe.store.rglob("*") if path.is_file()}


def test_debug_says_what_it_lacks(pipe):
    pipe.target(name="data")(lambda: 1)
    pipe.target(name="fit", map={"n": [1, 2]})(lambda n, data: n + data)
    assert pipe.debug("fit", n=1, data=5) == 6
    with pytest.raises(NotBuilt, match="needs `data`"):
        pipe.debug("fit", n=1)
    build(pipe)
    with pytest.raises(DefinitionError, match=r"say which to call: n=\.\.\."):
        pipe.debug("fit")


def test_force_reruns_only_what_is_named_and_a_failure_keeps_the_value(pipe, tmp_path):
    flag = tmp_path / "flag"
    pipe.target(name="a")(lambda: 1)
    pipe.target(name="b", cue="never", ignore=flag)(lambda a: a / (not flag.exists()))
    build(pipe)
    assert build(pipe, "b", force=True) == ["b"]
    flag.touch()
    build(pipe, "b", force=True, keep_going=True)
    with pytest.warns(OutdatedWarning, match="failed"):
        assert pipe.read("b") == 1
    flag.unlink()
    assert (build(pipe), build(pipe), pipe.read("b")) == (["b"], [], 1)


def test_a_notebook_shows_the_graph_with_names_as_text(pipe):
    from IPython.core.formatters import DisplayFormatter

    def shown():
        return ElementTree.fromstring(f"<p>{DisplayFormatter().format(pipe)[0]['text/html']}</p>")

    pipe.target(name="a")(lambda: 1)
    pipe.target(name="<b>&")(lambda a: 1 / 0)
    build(pipe, keep_going=True)
    pipe.target(name="c", map={"n": [1]})(lambda a, n: 1)
    assert [each.text for each in shown().iter("text")] == ["a", "<b>&", "c"]
    assert len(list(shown().iter("path"))) == 2
    assert [row[1].text for row in shown().iter("tr")] == ["current", "failed", "outdated"]
    pipe.target(name="d")(lambda later: 1)
    assert "names no target" in shown()[0].text


def test_debug_says_why_it_cannot_pick_a_branch(pipe):
    pipe.target(name="fit", cross={"a": [0, 1], "b": [1, 2]})(lambda a, b: b / a)
    pipe.make(max_workers=0, keep_going=True)
    with pytest.raises(DefinitionError, match="no branch of `fit` with that a failed"):
        pipe.debug("fit", a=1)
    with pytest.raises(DefinitionError, match="there is no branch of `fit` with that a,"):
        pipe.debug("fit", a=5)
