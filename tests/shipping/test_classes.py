"""A script's classes and decorated functions work in a worker as they do in the caller."""

import sys
import textwrap
from types import ModuleType

import pytest
from support import run_script

START = """
import abc, dataclasses, enum, functools, sys, typing
run = lambda *call: q.submit(*call).result()
def same(*call):
    there, here = [run(*call), run(*call)], [call[0](*call[1:]), call[0](*call[1:])]
    assert there == here, (there, here)
"""

CASES = {
    "slots": """
        @dataclasses.dataclass(slots=True)
        class Point:
            x: int
            tags: list = dataclasses.field(default_factory=list)
        class Private:
            __slots__ = ("__x", "__weakref__")
            def __init__(self):
                self.__x = 1
            def get(self):
                return self.__x
        same(lambda p: (p, Point(2), hasattr(p, "__dict__"), Private().get()), Point(1))
        same(lambda: dataclasses.fields(Point)[0].default is dataclasses.MISSING)
    """,
    "enums": """
        class Planet(enum.Enum):
            EARTH = HOME = 6, 2
            def __init__(self, mass, radius):
                self.density = mass / radius
        class Status(int, enum.Enum):
            def __new__(cls, code, label):
                member = int.__new__(cls, code)
                member._value_, member.label = label, label.title()
                return member
            OK = 200, "ok"
        class Access(enum.Flag):
            NONE, READ, WRITE, BOTH = range(4)
        same(lambda p: (p.density, Planet["HOME"], Status("ok").label, Status.OK + 1), Planet.HOME)
        same(lambda a: (a | Access.WRITE, Access["BOTH"], Access.NONE, ~a), Access.READ)
    """,
    "hooks that have already run": """
        PLUGINS, MADE = {}, []
        class Counted(type):
            def __init__(cls, name, bases, body, **_):
                MADE.append(body["title"])
        class Plugin(metaclass=Counted):
            title = "base"
            def __init_subclass__(cls, key):
                PLUGINS[key] = cls
        class Csv(Plugin, key="csv"):
            title = "commas"
        def extend():
            class Json(Plugin, key="json"):
                title = "braces"
            return PLUGINS.pop("json").title
        same(lambda: (PLUGINS["csv"], Csv.title, MADE))
        same(extend)
    """,
    "typing": """
        Id, P = typing.NewType("Id", int), typing.ParamSpec("P")
        class Row(typing.TypedDict, total=False):
            id: Id
        class Named(Row):
            name: str
        def call(fn: typing.Callable[P, int], *args: P.args, **kwargs: P.kwargs):
            return fn(*args)
        same(lambda: (Named(id=call(Id, 1)), Named.__required_keys__))
        if sys.version_info >= (3, 12):
            exec("type Tree = int | list[Tree]\\ndef depth(tree: Tree): return 0")
            same(depth, 1)
    """,
    "functools": """
        class Shape:
            @functools.cached_property
            def area(self):
                return 4
            @functools.singledispatchmethod
            def scale(self, by):
                return "other"
            @scale.register
            def _(self, by: int):
                return "int"
        @functools.singledispatch
        def show(value):
            return "other"
        same(lambda: (Shape().area, Shape().scale(1), Shape().scale(""), show(Shape())))
        show.register(Shape, lambda value: "shape")
        assert (run(show, Shape()), run(show, 1)) == ("shape", "other")
    """,
    "inherited attributes": """
        class Base:
            level = 0
        class Child(Base):
            level = 0
        def bump():
            Base.level += 1
            return Child.level
        assert run(bump) == 0
        del Child.level
        assert run(bump) == 2
        class Sized(abc.ABC): ...
        assert not run(issubclass, str, Sized)
        Sized.register(str)
        assert run(issubclass, str, Sized)
    """,
    "instances in attributes": """
        class Key:
            table = None
            def __init__(self, name):
                self.name = name
            def __eq__(self, other):
                return self.name == other.name
            def __hash__(self):
                return hash(self.name)
        Key.table = {Key("a"): 1}
        same(lambda: Key.table[Key("a")])
    """,
    "made by a worker": """
        def load():
            global Token
            class Token:
                __slots__ = ("text",)
                def __init__(self):
                    self.text = "hello"
        run(load)
        token = run(lambda: Token())
        assert run(lambda t: (isinstance(t, Token), t.text), token) == (True, "hello")
    """,
    "exceptions": """
        class Gone(OSError):
            def __init__(self, path):
                super().__init__("gone")
                self.errno, self.filename = 2, path
        class Several(ExceptionGroup):
            def __new__(cls, errors, code):
                return super().__new__(cls, "several", errors)
        def fail(error):
            raise error
        error = q.submit(fail, Gone("a.txt")).exception()
        assert (error.errno, error.filename, error.args) == (2, "a.txt", ("gone",))
        error = q.submit(lambda: fail(Several([KeyError(1)], 7))).exception()
        assert (type(error), error.message, error.args[1]) == (Several, "several", 7)
        assert q.submit(lambda: nowhere).exception().name == "nowhere"
        assert q.submit(lambda: [].nothing).exception().name == "nothing"
        assert q.submit(b"a\\xff".decode).exception().start == 1
    """,
}


@pytest.mark.parametrize("backend", ["subprocess", "inline"])
@pytest.mark.parametrize("case", CASES)
def test_a_copy_behaves_as_the_original(make, monkeypatch, case, backend):
    script = ModuleType("a_script")
    monkeypatch.setitem(sys.modules, script.__name__, script)
    script.q = make(backend=backend)
    exec(START + textwrap.dedent(CASES[case]), vars(script))


def test_a_copy_made_by_plain_cloudpickle_does_not_alter_the_callers_class(tmp_path):
    run_script(
        tmp_path,
        """
        import callq, cloudpickle
        class Model:
            version = 1
        def upgrade(saved):
            model = cloudpickle.loads(saved)
            type(model).version = 2
            return model
        model = callq.TaskQueue(1).submit(upgrade, cloudpickle.dumps(Model())).result()
        assert (type(model), Model.version) == (Model, 1)
        """,
    )


@pytest.mark.parametrize(
    "body",
    ["cls.n = 0", "cls.n = n", "m = cls.n = n", "cls.n = n; lambda: cls", "Box.n = n"],
)
def test_an_attribute_that_the_worker_assigns_is_its_own_even_if_nothing_changed(make, body):
    script, q = {"__name__": "script"}, make()
    exec(f"class Box:\n    n = 0\n    @classmethod\n    def assign(cls, n): {body}", script)
    exec("def look(): return Box.n", script)
    q.submit(script["Box"].assign, 0).result()
    script["Box"].n = 5
    assert q.submit(script["look"]).result() == 0
