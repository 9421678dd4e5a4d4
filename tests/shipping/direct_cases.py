"""Small scripts for `test_differential.py`. A blank line ends a notebook's cell.

`same(fn, *args)` runs a call through a queue and directly, and compares. `run` only does the first.
The first line of a script names the libraries that it needs.
"""

LIBRARY = """
import logging, sqlite3, threading
MODELS, UNSET, NAMES = {}, object(), ["a"]
class Nothing: ...
NOTHING = Nothing()
class Settings:
    def __init__(self):
        self.rate, self.model, self.limits = 1, None, {"low": 0, "high": 9}
        self.lock, self.db = threading.Lock(), sqlite3.connect(":memory:")
settings, DB = Settings(), sqlite3.connect(":memory:")
log = logging.getLogger("library")
log.addHandler(logging.NullHandler())
def load(): MODELS["m"] = settings.model = "loaded"
def predict(): return MODELS.get("m"), settings.model
def price(): return _rate() * 10
def _rate(): return settings.rate
STEPS = {}
def register(step): STEPS[step.__name__] = step
def call(name): return STEPS[name]()
TABLE = bytearray(1_000_000)
def first(): return TABLE[0]
import os
RATE, PID, FOLDER, LAYERS, READY = 1, os.getpid(), os.path.join("a", "b"), [1], False
def constants(): return RATE, FOLDER, list(LAYERS)
def pid(): return PID
NESTED = {"db": {"host": "a"}, "ports": [1]}
class Plugins: names = []
def nested(): return NESTED, Plugins.names
ARGS, SIZES = None, {"low": 1}
COUNT = 0
def bump():
    global COUNT
    COUNT += 1
def count(): return COUNT
def closure():
    def both_ways():
        global COUNT
        COUNT = 10
        bump()
        after = COUNT
        COUNT += 5
        return after, count()
    return both_ways, lambda: (bump(), COUNT)
class Config:
    debug = False
def fetch(): return "real"
def configured(): return ARGS, dict(SIZES), settings.rate, Config.debug, fetch()
def warm():
    global READY
    was, READY = READY, True
    return was
def pick(value): return value is UNSET, value is NOTHING
"""

LIGHT = {
    "a module's objects are the module's": """
        import library
        from library import DB, MODELS, NOTHING, UNSET, log, pick, predict, settings
        APP = {"models": MODELS, "db": DB, "missing": UNSET}
        def load(): MODELS["m"] = "by the script"
        def choose(value=UNSET, models=MODELS): return pick(value), models is library.MODELS

        q.setup(load), load()
        same(predict), same(choose), same(choose, NOTHING), same(pick, UNSET), same(pick, 1)
        same(lambda: (APP["models"] is library.MODELS, APP["db"] is DB is library.DB))
        same(lambda: (pick(APP["missing"]), settings is library.settings, len(log.handlers)))
        assert run(lambda: [UNSET, NOTHING]) == [UNSET, NOTHING]
    """,
    "a module's constants": """
        import library, os
        from unittest import mock
        setattr(library, "RATE", 5)
        library.FOLDER = "elsewhere"
        def inside():
            import library
            return library.RATE
        def assign(): library.RATE = 9

        same(inside), same(library.constants), same(lambda: library.RATE)
        with mock.patch("library.RATE", 5.0):
            same(lambda: repr(library.constants()))
        library.RATE, library.LAYERS = 1, [2]
        same(library.constants)
        library.LAYERS.append(3)
        same(library.constants)
        library.warm()
        assert run(library.pid) == run(os.getpid) and run(library.warm) is False
        run(assign)
        library.RATE = 7
        assert run(library.constants)[0] == 9
    """,
    "edits deep in a module's objects": """
        import library
        same(library.nested)

        library.NESTED["db"].update(host="b")
        library.NESTED["ports"].append(2)
        same(library.nested)

        inner = library.NESTED["db"]
        inner["host"] = "c"
        setattr(library.settings, "rate", 4)
        same(library.nested), same(library.price)

        library.Plugins.names.append("new")
        same(library.nested)
    """,
    "a module that is imported afresh": """
        import importlib, library, os, sys
        run(library.pid)
        del sys.modules["library"]
        library = importlib.import_module("library")
        assert run(lambda: __import__("library").pid() == os.getpid())
    """,
    "what the script sets through a module": """
        import argparse, library
        from library import Config

        same(library.configured)

        library.SIZES["low"] = 2
        library.settings.rate = 3
        Config.debug = True
        library.ARGS = argparse.Namespace(size=1)
        library.fetch = lambda: "fake"
        same(library.configured), same(lambda: library.configured())

        library.ARGS.size = 2
        library.SIZES.update(high=3)
        Config.debug = False
        same(library.configured)
    """,
    "a module's closures share its globals within a task": """
        import library
        both_ways, reads = library.closure()

        same(reads), same(both_ways), same(reads), same(library.bump), same(both_ways)
    """,
    "the interpreter's state": """
        import sys
        class Plugin: ...
        class First(Plugin): ...
        class Second(Plugin): ...
        def deep(n): return n and deep(n - 1)

        same(lambda: [each.__name__ for each in Plugin.__subclasses__()])
        sys.argv = ["program", "--fast"]
        sys.setrecursionlimit(9000)
        same(lambda: sys.argv), same(deep, 8000)
    """,
    "a resource's methods read globals": """
        LIMITS, RATE, SEEN = {"high": 1}, 1, []
        class Base:
            def limit(self): return LIMITS["high"]
        class Model(Base):
            scale = 1
            def __init__(self): self.seen = len(SEEN)
            def read(self): return self.limit(), RATE, self.scale
            def is_own(self): return model is self
        def make(): return lambda: RATE
        model, closure = q.resource(Model), q.resource(make)

        assert run(model.is_own) and run(model.read) == (1, 1, 1) and run(closure) == 1
        RATE = 2
        assert run(closure) == 2
        LIMITS["high"], RATE, Model.scale = 3, 4, 5
        SEEN.append(__import__("threading").Event())  # which only building would have to send
        assert run(model.read) == run(lambda: model.read()) == (3, 4, 5)
    """,
    "a failed resource as a global": """
        class Broken:
            def __init__(self): raise ValueError("no")
            def read(self): return broken
        broken = q.resource(Broken)

        for task in (broken.read, lambda: broken.read()):
            assert isinstance(q.submit(task).exception(), callq.ResourceError)
    """,
    "decimal's context and mpmath's precision": """
        # mpmath
        import decimal, mpmath
        def third(): return str(decimal.Decimal(2) / 3), str(mpmath.mpf(2) / 3)

        same(third)
        decimal.getcontext().prec, mpmath.mp.dps = 5, 40
        same(third)
        with decimal.localcontext(rounding=decimal.ROUND_DOWN):
            same(third)
        same(third)
        decimal.getcontext().traps[decimal.DivisionByZero] = False
        same(lambda: decimal.Decimal(1) / 0)
    """,
    "the options of numpy and pandas": """
        # numpy pandas
        import numpy as np, pandas as pd
        def show(): return str(np.array([1 / 3])), np.geterr(), pd.Series([1 / 3]).to_string()

        same(show)
        np.seterr(divide="raise"), np.set_printoptions(precision=2)
        pd.set_option("display.precision", 1)
        same(show)
        np.set_printoptions(formatter={"float": lambda x: "x"})
        pd.options.display.float_format = "{:.0%}".format
        same(show)
        with np.errstate(all="ignore"), pd.option_context("display.float_format", None):
            same(show)
        np.set_printoptions(precision=8), pd.reset_option("display.float_format")
        same(show)
    """,
    "edits of a module's objects": """
        import library
        from library import NAMES, price, settings
        def both(): return settings.rate, price(), settings.limits, NAMES, library.NAMES

        same(both)
        settings.rate, settings.limits["high"] = 5, 99
        NAMES.append("b")
        same(both)
        del settings.limits["low"]
        settings.rate = 1
        same(both)
        for task in (price, lambda: price(), lambda: library.price()):
            settings.rate += 1
            same(task)
    """,
    "edits of a module's large object": """
        from library import TABLE, first
        TABLE[0] = 1
        same(first)
        TABLE.insert(0, 2)
        same(first)
    """,
    "an edit spares what a worker loaded": """
        import library
        q.setup(library.load).result()

        from library import MODELS, predict, settings
        settings.rate, MODELS["other"] = 7, 1
        library.load, seen = None, run(lambda: (predict(), settings.rate, sorted(MODELS)))
        assert seen == (("loaded", "loaded"), 7, ["m", "other"]), seen
    """,
    "a module's name that the caller has rebound": """
        import library
        library.settings = library.Settings()
        library.settings.rate, library.LATE = 3, [1]
        from library import LATE, settings
        same(lambda: (settings is library.settings, library.price(), LATE is library.LATE))
        library.OPEN = (n for n in "ab")
        from library import OPEN
        assert "library.OPEN" in (error := refused(lambda: next(OPEN))), error
    """,
    "a module's registry of the script's functions": """
        from library import STEPS, call, register
        def step(): return K
        K = register(step) or 1
        same(call, "step")

        def step(): return -K
        register(step), same(call, "step")
        K = 2
        same(call, "step")
    """,
    "the process's own objects": """
        from os import environ
        from sys import argv, modules, stdout
        import os, sys
        same(lambda: (environ is os.environ, modules is sys.modules, argv is sys.argv))
    """,
    "globals that share an object": """
        ROW = [0]
        TABLE, INDEX = [ROW, [1]], {"first": ROW}
        def shared(): return TABLE[0] is INDEX["first"], INDEX["first"]

        same(lambda: TABLE), same(shared)
        INDEX["second"] = TABLE[1]
        same(lambda: INDEX["second"] is TABLE[1])
        ROW.append(5)
        same(shared), same(lambda: ROW is INDEX["first"])
        TABLE[0] = list(ROW)
        same(shared)
        ROW.append(6)
        same(shared), same(lambda: TABLE)
        del TABLE
        same(lambda: INDEX)
    """,
    "functions and classes in circles": """
        def first(): return first.next is second
        def second(): return second.next is first
        first.next, second.next = second, first
        class Node:
            def __hash__(self): return SALT
        SALT, ROOT = 3, Node()
        Node.root, Node.all, STEPS = ROOT, {ROOT}, {"first": first}
        same(lambda: (ROOT is Node.root, ROOT in Node.all, STEPS["first"] is first))
        same(first), same(second)
    """,
    "a name that was rebound is new or gone": """
        import sys
        K, SCALE, HUGE = 1, 2, [0]
        class Model:
            def __call__(self): return SCALE
        def load():
            global MODEL
            MODEL = Model()
        def peek(name): return vars(sys.modules["__main__"]).get(name, "gone")
        q.setup(load), same(lambda: (K, HUGE))

        K, SCALE, HUGE = 2, 3, (n for n in "ab")
        assert run(peek, "K") in (2, "gone") and run(peek, "HUGE") == "gone"
        assert run(lambda: MODEL()) == 3
        same(lambda: (globals()["K"], eval("SCALE + K")))
    """,
    "postponed annotations": """
        from __future__ import annotations
        import dataclasses, typing
        from decimal import Decimal
        from fractions import Fraction
        def price(net: Decimal) -> list[Item]: ...
        @dataclasses.dataclass
        class Item:
            part: Fraction | None = None
        same(typing.get_type_hints, price), same(typing.get_type_hints, Item)
    """,
    "locks": """
        import threading
        LOCK, LOCAL, SLOTS = threading.Lock(), threading.local(), threading.Semaphore(2)
        class Counter:
            guard = threading.RLock()
            def __init__(self): self.lock = LOCK
        COUNTER = Counter()
        def guarded():
            with LOCK, SLOTS, Counter.guard:
                LOCAL.x = 1
                return COUNTER.lock.locked(), LOCAL.x
        same(guarded), same(guarded)
    """,
    "assigning what a name already holds": """
        N = M = 0
        class Model:
            loaded = ready = None
            @classmethod
            def unload(cls): cls.ready = None
        def helper():
            global M
            M = 0
        def reset(really):
            global N
            for _ in range(really):
                try:
                    N = Model.loaded = 0 if N else N
                    Model.loaded = None
                finally:
                    helper(), Model.unload()
        def read(): return N, M, Model.loaded, Model.ready
        run(read), run(reset, 1)

        N = M = Model.loaded = Model.ready = 5
        assert run(read) == (0, 0, None, None)
    """,
    "C structures and properties": """
        import ctypes
        class Point(ctypes.Structure):
            _fields_ = [("x", ctypes.c_int), ("y", ctypes.c_double)]
            def norm(self): return abs(self.x) * UNIT
        class Twice(property):
            def __get__(self, *args): return 2 * super().__get__(*args)
        class Box:
            size = Twice(lambda self: 4)
        UNIT = 2
        same(lambda p: (p.norm(), p.y, ctypes.sizeof(Point), Box().size), Point(-3, 0.5))
        assert type(run(Point, 1)) is Point
        Made = type("Made", (ctypes.Structure,), {"_fields_": [("x", ctypes.c_int)]})
        assert "move it to a module" in refused(lambda: Made(1).x)
    """,
    "numpy": """
        # numpy
        import numpy as np
        GRID = np.arange(200_000.0)
        FROZEN = GRID.copy()
        FROZEN.flags.writeable = False
        MASKED, LAYERS = np.ma.masked_less(np.arange(5), 2), [GRID]
        def look(): return GRID[-1], FROZEN.sum(), MASKED.tolist(), LAYERS[0] is GRID

        same(look)
        GRID[-1], MASKED[4] = -1, np.ma.masked
        same(look), same(lambda m: (m.tolist(), m.fill_value), MASKED)
    """,
    "pandas": """
        # pandas
        import pandas as pd
        CUTOFF, RULE, FLOOR = 2, "x < @TOP", 4
        TOP, FRAME = 8, pd.DataFrame({"x": range(10), "tag": pd.Categorical(list("ab") * 5)})
        FRAME["day"] = pd.date_range("2020", periods=10, tz="UTC")
        def keep(rule=RULE): return FRAME.query("x > @CUTOFF").query(rule).to_dict("list")

        same(keep)
        CUTOFF, TOP, FRAME.loc[9, "x"] = 5, 9, 6
        same(keep), same(keep, "x > @FLOOR")
        FLOOR = 7
        assert list(q.map(keep, ["x > @FLOOR"])) == [keep("x > @FLOOR")]
    """,
    "pydantic": """
        # pydantic
        import pydantic
        LOWEST = 0
        class Tag(pydantic.BaseModel):
            name: str = "none"
        class User(pydantic.BaseModel):
            age: int
            tags: list[Tag] = []
            boss: "User | None" = None
            _visits: int = pydantic.PrivateAttr(3)
            @pydantic.field_validator("age")
            @classmethod
            def at_least(cls, age): return max(age, LOWEST)
        def parse(age): return User(age=age, tags=[{}], boss={"age": 1})

        same(parse, "-4"), same(lambda u: (u.model_dump(), u._visits), parse(3))
        LOWEST = 9
        same(parse, 1), same(User.model_json_schema)
        assert isinstance(q.submit(parse, "old").exception(), pydantic.ValidationError)
        def inside(queue):
            class Point(pydantic.BaseModel):
                x: int = pydantic.Field(gt=0)
            class Line(pydantic.BaseModel):
                start: Point
            same(lambda line: Line(start={"x": line.start.x + 1}), Line(start=Point(x=1)))
        inside(q)
    """,
    "attrs": """
        # attrs
        import attrs
        @attrs.frozen
        class Size:
            width: int = attrs.field(converter=int, validator=attrs.validators.gt(0))
            tags: list = attrs.Factory(list)
        same(lambda size: (attrs.evolve(size, width="7"), attrs.asdict(size)), Size(1))
        def inside():
            @attrs.define
            class Pair:
                left: Size
            same(lambda: Pair(Size(2)))
        inside()
    """,
    "SQLAlchemy": """
        # sqlalchemy
        import sqlalchemy as sa
        from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship
        class Base(DeclarativeBase): ...
        key = lambda name: sa.Column(name, sa.ForeignKey(name + ".id"))
        wrote = sa.Table("wrote", Base.metadata, key("book"), key("author"))
        class Book(Base):
            __tablename__ = "book"
            id: Mapped[int] = mapped_column(primary_key=True)
            authors: Mapped[list["Author"]] = relationship(secondary=wrote)
            def label(self): return PREFIX + self.authors[0].name

        class Author(Base):
            __tablename__ = "author"
            id: Mapped[int] = mapped_column(primary_key=True)
            name: Mapped[str]
        PREFIX = "by "
        def store(book):
            Base.metadata.create_all(engine := sa.create_engine("sqlite://"))
            with Session(engine) as session:
                session.merge(book)
                found = session.scalars(sa.select(Book)).one().label()
                links = session.execute(sa.select(wrote)).all()
            engine.dispose()
            return found, [tuple(row) for row in links]

        same(store, Book(id=1, authors=[Author(id=2, name="x")]))
        PREFIX = "from "
        same(store, Book(id=1, authors=[Author(id=2, name="x")]))
        assert type(run(lambda: Book(id=3))) is Book
        def inside(table):
            from sqlalchemy.orm import declarative_base
            Old = declarative_base()
            class Row(Old):
                __tablename__ = table
                id = sa.Column(sa.Integer, primary_key=True)
            same(lambda row: (row.id, str(sa.select(Row))), Row(id=4))
        inside("one"), inside("two")
    """,
    "loguru": """
        # loguru
        from loguru import logger
        import pathlib
        logger.remove()
        logger.add("log.txt", format="{level} {function} {extra} {message}", level="INFO")
        bound = logger.bind(job=1)
        def work():
            logger.debug("hidden"), logger.info("plain {}", "{}"), bound.warning("bound")
        same(work)
        lines = pathlib.Path("log.txt").read_text().splitlines()
        assert len(lines) == 4 and lines[:2] == lines[2:], lines
    """,
}

HEAVY = {
    "polars": """
        # polars
        import polars as pl
        SALES, DOUBLE = pl.DataFrame({"x": [1, 2]}), pl.col("x") * 2
        def total(): return pl.sql("select sum(x) as x from SALES").select(DOUBLE).collect().item()

        same(total)
        SALES[0, "x"] = 10
        same(total)
    """,
    "duckdb": """
        # duckdb pandas
        import duckdb, pandas as pd
        RATES = pd.DataFrame({"r": [1, 2]})
        def total(): return duckdb.sql("select sum(r) from RATES").fetchall()

        same(total)
        RATES = pd.DataFrame({"r": [7]})
        same(total)
        RATES.loc[0, "r"] = 8
        same(total)
    """,
    "statsmodels": """
        # statsmodels
        import numpy as np, pandas as pd, statsmodels.formula.api as smf
        DATA = pd.DataFrame({"x": [1.0, 2, 3, 5], "y": [2.0, 4, 7, 9]})
        def dose(x): return x
        def slope(formula="y ~ dose(x)"):
            return smf.ols(formula, DATA).fit().params.iloc[1].round(6)

        same(slope)
        def dose(x): return x / 10
        same(slope), same(slope, "y ~ np.log(x)")
    """,
    "matplotlib's and scikit-learn's settings": """
        # matplotlib sklearn
        import matplotlib.style, sklearn
        def look():
            names = "font.sans-serif", "axes.facecolor", "axes.prop_cycle"
            return [matplotlib.rcParams[name] for name in names], sklearn.get_config()

        same(look)
        matplotlib.rcParams["font.sans-serif"].insert(0, "SimHei")
        same(look)
        with matplotlib.style.context("ggplot"), sklearn.config_context(transform_output="pandas"):
            same(look)
        same(look)
    """,
    "jax": """
        # jax
        import jax
        def third(): return float(jax.numpy.ones(1)[0] / 3)

        for is_double in (True, False):
            jax.config.update("jax_enable_x64", is_double)
            same(third)
    """,
    "numba": """
        # numba
        import numba, numpy as np
        SHIFT = 3
        @numba.njit
        def inner(x): return x + SHIFT
        @numba.njit("f8(f8[:])")
        def total(values): return inner(values.sum())
        @numba.vectorize
        def twice(x): return 2 * x

        same(total, np.ones(3)), same(lambda: (inner(1), twice(np.ones(2)).tolist()))
        assert run(lambda: len(inner.signatures)) == 2
    """,
    "torch": """
        # torch
        import torch, torch.backends.cudnn as cudnn
        class Net(torch.nn.Linear):
            def forward(self, x): return super().forward(x).sum()
        MODEL = Net(3, 2)
        OPTIMIZER = torch.optim.SGD(MODEL.parameters(), lr=0.5)
        def step():
            OPTIMIZER.zero_grad(), MODEL(torch.ones(3)).backward(), OPTIMIZER.step()
            return MODEL.weight.tolist(), cudnn.deterministic

        same(lambda: MODEL(torch.ones(3)).item()), same(step), same(step)
        OPTIMIZER.param_groups[0]["lr"] = 0.25
        same(step)

        def modes():
            value = torch.ones(1, 1, requires_grad=True) @ torch.ones(1, 1)
            return value.dtype, value.requires_grad, value.device
        meta = torch.device("meta")
        for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu"), meta):
            with mode:
                same(modes)
            same(modes)
        torch.set_default_dtype(torch.float64)
        same(modes)
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"  # then the older getter raises
        same(modes)
    """,
}
