"""Modules whose `result()` is the number that stands in place of `$`, each by another route."""

ROUTES = {
    "helper": "def helper(): return $\ndef result(): return helper()",
    "constant": "N = $\ndef result(): return N",
    "nested_constant": "C = {'a': [{'b': $}], 's': {'x', 'y', 'z'}}\n"
    "def result(): return C['a'][0]['b']",
    "closure": "def make(k): return lambda: k\nresult = make($)",
    "second_closure": "def make(k): return lambda: k\n"
    "a, b = make(0), make($)\ndef result(): return a() + b()",
    "shared_cell": """
        def make(k):
            def bump():
                nonlocal k
                k += $
            return bump, lambda: k
        bump, get = make(0)
        def result(): return bump() or get()""",
    "submodule": "import xml.dom.minidom\n"
    "def result(): return len(xml.dom.minidom.parseString('<a/>').childNodes) * $",
    "default": "def result(k=$): return k",
    "keyword_default": "def result(*, k=$): return k",
    "function_attribute": "def result(): return result.k\nresult.k = $",
    "comprehension": "N = $\ndef result(): return [N for _ in 'x' if _ in {'x', 'y'}][0]",
    "class_in_function": "N = $\ndef result():\n    class A:\n        k = N\n    return A.k",
    "mutual_recursion": "def odd(n): return even(n - 1)\n"
    "def even(n): return odd(n - 1) if n else $\ndef result(): return even(4)",
    "table_of_functions": "T = {'a': lambda: 0, 'b': lambda: $}\ndef result(): return T['b']()",
    "partial": "import functools\nresult = functools.partial(lambda k: k, $)",
    "method": "class A:\n    def f(self): return $\ndef result(): return A().f()",
    "inherited": """
        import abc
        class A(abc.ABC):
            def f(self): return $
        class B(A):
            def f(self): return super().f()
        def result(): return B().f()""",
    "class_attribute": "class A:\n    k = $\ndef result(): return A.k",
    "property": "class A:\n    @property\n    def k(self): return $\ndef result(): return A().k",
    "static_and_class_methods": """
        class A:
            @staticmethod
            def f(): return $
            @classmethod
            def g(cls): return cls.f()
        def result(): return A.g()""",
    "cached_property": """
        import functools
        class A:
            @functools.cached_property
            def k(self): return $
        a = A()
        def result(): return a.k""",
    "metaclass": "class M(type):\n    def __call__(cls): return $\n"
    "class A(metaclass=M): pass\ndef result(): return A()",
    "slots": "class A:\n    __slots__ = ('k',)\na = A()\na.k = $\ndef result(): return a.k",
    "bound_method": "class A:\n    def f(self): return self.k\na = A()\na.k = $\nresult = a.f",
    "dataclass": """
        from dataclasses import dataclass, field
        @dataclass(frozen=True)
        class A:
            k: list[int] = field(default_factory=lambda: [$])
        def result(): return A().k[0]""",
    "made_dataclass": "from dataclasses import make_dataclass\n"
    "A = make_dataclass('A', [('k', int, $)])\ndef result(): return A().k",
    "named_tuple": "from typing import NamedTuple\n"
    "class A(NamedTuple):\n    k: int = $\ndef result(): return A().k",
    "enum": "import enum\nclass A(enum.Enum):\n    K = $\ndef result(): return A.K.value",
    "enum_attribute": """
        import enum
        class A(enum.Enum):
            K = ALIAS = 0, $
            def __init__(self, _, k): self.k = k
        def result(): return A["ALIAS"].k""",
    "subclass_hook": """
        SEEN = []
        class A:
            def __init_subclass__(cls, k): SEEN.append(cls.j * k)
        class B(A, k=$): j = 1
        def result(): return sum(SEEN) * B.j""",
    "metaclass_hook": """
        class M(type):
            def __new__(cls, name, bases, body):
                return super().__new__(cls, name, bases, body | {'k': body['j']})
        class A(metaclass=M): j = $
        def result(): return A.k""",
    "missing_default": """
        import dataclasses as d
        @d.dataclass
        class A: k: int
        def result(): return $ * (d.fields(A)[0].default is d.MISSING)""",
    "type_names": """
        from typing import Callable, Generic, NewType, ParamSpec, TypeVar
        Count, P, T = NewType('Count', int), ParamSpec('P'), TypeVar('T')
        class A(Generic[T]):
            def call(self, f: Callable[P, T], *args: P.args) -> T: return f(*args)
        def result(): return A().call(Count, $)""",
    "flag": "import enum\nclass A(enum.IntFlag):\n    J = 8\n    K = $\n"
    "def result(): return int(A.J | A.K) - 8",
    "decorator": "def plus(f): return lambda: f() + $\n@plus\ndef result(): return 0",
    "decorated": """
        import functools
        def logged(f):
            @functools.wraps(f)
            def wrapper(): return f()
            return wrapper
        @logged
        def result(): return $""",
    "lru_cache": """
        import functools
        @functools.lru_cache
        def down(n): return down(n - 1) if n else $
        def result(): return down(3)""",
    "context_manager": """
        import contextlib
        @contextlib.contextmanager
        def opened(): yield $
        def result():
            with opened() as k: return k""",
    "single_dispatch": """
        import functools
        @functools.singledispatch
        def f(x): return 0
        @f.register
        def _(x: int): return $
        def result(): return f(0)""",
    "handled_exception": "def result():\n    try: return 1 / 0\n    except Exception: return $",
    "docstring_that_is_read": "def f():\n    '$'\ndef result(): return int(f.__doc__)",
    "pattern": "import re\nP = re.compile('x{$}')\ndef result(): return P.match('xxx').end()",
    "cycle": "L = [$]\nL.append(L)\ndef result(): return L[1][1][0]",
    "lock_and_logger": """
        import logging, threading
        lock, log = threading.Lock(), logging.getLogger(__name__)
        def result():
            with lock:
                log.debug('hello')
                return $""",
    "memo": "M = {}\ndef result(): return M.setdefault('k', $)",
    "counter": "N = 0\ndef result():\n    global N\n    N += $\n    return N",
    "sentinel": "UNSET = object()\ndef result(k=UNSET): return $ if k is UNSET else 0",
    "which_sentinel": "A, B = object(), object()\nMODE = [None, A, B][$]\n"
    "def result(): return (MODE is A) + 2 * (MODE is B)",
    "array": "import numpy as np\nA = np.zeros(5000, int)\nA[2500] = $\n"
    "def result(): return int(A.sum())",
    "vectorized": "import numpy as np\nf = np.vectorize(lambda x: $)\n"
    "def result(): return int(f(0))",
    "data_frame": """
        import pandas as pd
        D, LEAST = pd.DataFrame({'k': [1, 2, 3], 's': list('abc')}), $
        def result(): return int(D.query('k >= @LEAST').k.min())""",
    "pydantic": """
        import pydantic
        class A(pydantic.BaseModel):
            k: int = pydantic.Field(default=$)
        def result(): return A().k""",
}

# Each is a way for flow.py to call `step` in the module `kit.walk`.
IMPORTS = {
    "attribute": ("import kit.walk", "return kit.walk.step()"),
    "alias": ("import kit.walk as w", "return w.step()"),
    "from": ("from kit.walk import step", "return step()"),
    "star": ("from kit.walk import *", "return step()"),
    "inside": ("", "import kit.walk; return kit.walk.step()"),
    "inside_alias": ("", "import kit.walk as w; return w.step()"),
    "inside_from": ("", "from kit.walk import unused as _, step as s; return s()"),
    "inside_submodule": ("", "from kit import walk; return walk.step()"),
    "inside_nested": ("", "from kit import walk; return (lambda: walk.step())()"),
    "relative": ("from kit.front import relay", "return relay()"),
    "module_getattr": ("import kit.front", "return kit.front.lazy()"),
    "getattr": ("from kit import walk", "return getattr(walk, 'st' + 'ep')()"),
    "passed": ("from kit import walk", "return (lambda m: m.step())(walk)"),
}
KIT = {
    "kit/__init__": "",
    "kit/walk": "def step(): return 1\ndef unused(): return 0\ndef spare(): return 7",
    "kit/front": """
        def relay():
            from .walk import step
            return step()
        def __getattr__(name):
            if name == "lazy": return relay
            raise AttributeError(name)""",
}
