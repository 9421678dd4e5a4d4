"""After any sequence of edits, `make` gives what a build from an empty store gives."""

import re
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pipeline.workspace import build

pytestmark = pytest.mark.slow

WALK = """
import functools
from rules import OFFSET
def step(x, by={default}): return x * {helper} + by + OFFSET
def scaler(k): return lambda x: x * k
scale = scaler({closure})
@functools.cache
def bonus():
    import rules
    return rules.extra()
class Model:
    def __init__(self, k): self.k = k
    def predict(self): return self.k % ({method} + 2)
"""
RULES = "OFFSET = {constant}\ndef extra(): return {inner}\ndef unused(): return {unused}"
FLOW = """
import pathlib, random, walk
@pipe.target(file=True)
def source(): return "data.txt"
@pipe.target
def data(source): return int(pathlib.Path(source).read_text())
@pipe.target
def sizes(): return [[1], [1, 2], [2, 1, 2]][{sizes}]
@pipe.target
def rates(data): return [data % 2, {body}]
@pipe.target({pattern})
def run(sizes, rates): return walk.Model(walk.step(sizes) + len(str(rates)) + random.randrange(99))
@pipe.target(map="run")
def score(run): return walk.scale(run.predict())
@pipe.target
def total(score): return sum(score) + walk.bonus()
"""
KNOBS = sorted({"data", *re.findall(r"{(\w+)}", WALK + RULES + FLOW)})
PATTERNS = ['map="sizes"', 'cross=("sizes", "rates")', 'cross=("rates", "sizes")']
TARGETS = ["data", "sizes", "rates", "score", "total"]
ACTIONS = st.sampled_from(["nothing", "make", "make part", "prune", "damage"])
EDITS = st.lists(st.tuples(st.sampled_from(KNOBS), st.integers(0, 2), ACTIONS), max_size=8)


def apply(project, knobs):
    knobs = knobs | {"pattern": PATTERNS[knobs["pattern"]]}
    project.write(walk=WALK.format(**knobs), rules=RULES.format(**knobs), flow=FLOW.format(**knobs))
    Path("data.txt").write_text(str(knobs["data"]))
    return project.load()


def check(pipe):
    predicted = pipe.outdated()
    assert set(build(pipe)) <= predicted.keys()
    assert pipe.outdated() == {}
    kept = [pipe.read(name) for name in TARGETS]
    pipe.store = pipe.store.with_name("empty")
    build(pipe)
    assert kept == [pipe.read(name) for name in TARGETS]
    shutil.rmtree(pipe.store)


@settings(
    max_examples=15,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(edits=EDITS)
def test_any_edits_give_the_values_of_a_clean_build(project, edits):
    shutil.rmtree(project.store, ignore_errors=True)
    knobs = dict.fromkeys(KNOBS, 1)
    build(apply(project, knobs))
    for knob, value, action in edits:
        knobs[knob] = value
        pipe = apply(project, knobs)
        if action == "make":
            check(pipe)
        elif action == "make part":
            build(pipe, "run")
        elif action == "prune":
            pipe.prune()
        elif action == "damage":
            sorted((project.store / "objects").iterdir())[value].write_bytes(b"")
    check(apply(project, knobs))
