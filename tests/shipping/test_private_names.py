"""Each private name that shipping relies on still does what `_compat.py` says."""

import importlib
import locale
import os
import pickle
import sys

import cloudpickle
import pytest

from callq import _compat


@pytest.mark.parametrize(("module", "function"), [("random", "random"), ("numpy.random", "rand")])
def test_default_generators(module, function):
    draw = getattr(importlib.import_module(module), function)
    [(home, name)] = [each for each in _compat.DEFAULT_GENERATORS if each[0].startswith(module)]
    generator = getattr(sys.modules[home], name)
    assert pickle.loads(pickle.dumps(generator)).random() == draw()


def test_every_edit_of_a_dict_is_counted():
    mapping = {"a": 1}
    if (counter := _compat.edit_counter(mapping)) is None:
        assert sys.version_info >= (3, 14)
        return
    counts = [counter.value]
    for edit in ("d['a'] = 1.0", "d.update(b=2)", "d.setdefault(3)", "d.popitem()", "del d['a']"):
        exec(edit, {"d": mapping})
        counts.append(counter.value)
    assert len(set(counts)) == 6
    assert (dict(mapping), counter.value) == ({"b": 2}, counts[-1])


def test_the_raw_environment_is_live(monkeypatch):
    before = dict(raw := _compat.raw_environment())
    monkeypatch.setenv("CALLQ_TEST", "new")
    assert raw != before and type(raw) is dict and len(raw) == len(os.environ)


def test_a_named_class_goes_home_as_the_original():
    original, copy = type("Local", (), {}), type("Local", (), {})
    _compat.name_class(_compat.tracking_name(original), copy)
    assert type(cloudpickle.loads(cloudpickle.dumps(copy()))) is original


def test_the_locale_is_read_as_the_public_function_reads_it():
    assert _compat.query_locale()(locale.LC_ALL) == locale.setlocale(locale.LC_ALL)


@pytest.mark.slow
def test_pandas_blocks_and_caches():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"a": [1]})
    frame["b"] = 2
    assert (frame._mgr.nblocks, _compat.merged_blocks(frame._mgr, 2).nblocks) == (2, 1)
    assert _compat.merged_blocks(frame._mgr, 1) is None
    dtype = pandas.Int64Dtype()
    assert dtype.itemsize and "_cache" in vars(dtype)
    assert "_cache" not in _compat.without_pandas_cache((vars(dtype),))[0]


@pytest.mark.slow
def test_pandas_options_are_live():
    pandas = pytest.importorskip("pandas")
    options, defaults = _compat.pandas_options()
    with pandas.option_context("display.precision", 1):
        assert (options["display"]["precision"], defaults["display.precision"]) == (1, 6)


def test_a_module_is_half_imported_while_its_code_runs(tmp_path, monkeypatch):
    source = "import sys, callq._compat as c; WAS = c.is_half_imported(sys.modules[__name__])"
    (tmp_path / "halfway.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("halfway")
    del sys.modules["halfway"]
    assert module.WAS and not _compat.is_half_imported(module)


def test_pydantics_scratch():
    class Model(pytest.importorskip("pydantic").BaseModel):
        x: int

    assert len(_compat.pydantic_scratch(Model)) == 2


@pytest.mark.slow
def test_logurus_state():
    logger = pytest.importorskip("loguru").logger
    sink = logger.add(lambda _: None, level=3)
    core, sinks, lowest, levels = _compat.loguru_state(logger.bind(a=1))
    logger.remove(sink)
    assert (sink in sinks, lowest, levels["INFO"]) == (True, 3, 20)
    assert core is _compat.loguru_state(logger)[0]
