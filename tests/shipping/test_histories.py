"""After any sequence of edits, assignments and imports, a task reads what a direct call reads."""

import pytest
from shipping.test_other_modules import write
from support import run_script, slow

CONF = """
import collections
class Settings:
    def __init__(self, n): self.n, self.tags = n, ["a"]
class Options:
    level = 1
RATE, ACTIVE, ITEMS, HANDLERS, settings = 1, None, [], {}, Settings(1)
SIZES, PROFILES = {"a": 1, "b": 2}, {"dev": {"lr": 1}, "prod": {"lr": 2}}
LAYERS, COUNTS = collections.ChainMap({}, {"a": 1}), collections.defaultdict(int)
def look():
    held = dict(LAYERS), COUNTS.default_factory, list(HANDLERS.items())
    return RATE, ACTIVE, ITEMS, list(SIZES.items()), PROFILES, vars(settings), Options.level, held
"""
USER = """
from shop.conf import RATE, SIZES, settings
def look(): return RATE, list(SIZES.items()), vars(settings)
"""
PLUGIN = """
from shop import conf
SEEN = conf.RATE, conf.SIZES.get("a"), conf.settings.n
conf.HANDLERS[__name__] = 0
SIZES, settings = conf.SIZES, conf.settings
def look(): return SEEN, list(SIZES.items()), vars(settings)
"""
PROGRAM = """
import collections, importlib, os, random, sys
import callq, shop, user
from shop import conf

STEPS = [
    "conf.RATE = n",
    "conf.Options.level = n",
    "shop.SIZES['a'] = n",
    "conf.SIZES[f'k{n}'] = n",
    "conf.SIZES.pop('b', None)",
    "conf.SIZES['a'] = conf.SIZES.pop('a', n)",
    "conf.SIZES = {'a': n, 'b': 2}",
    "conf.SIZES = {'b': 2, 'a': n}",
    "conf.settings.n = n",
    "user.settings.tags.append(n)",
    "conf.settings = conf.Settings(n)",
    "user.settings = conf.settings",
    "user.SIZES = conf.SIZES",
    "conf.ACTIVE = conf.PROFILES[random.choice(['dev', 'prod'])]",
    "conf.ACTIVE = None",
    "conf.PROFILES['prod']['lr'] = n",
    "conf.PROFILES['dev'] = {'lr': n}",
    "conf.ITEMS.append(conf.PROFILES['prod'])",
    "conf.ITEMS.clear()",
    "conf.ITEMS = conf.ITEMS[:1]",
    "conf.PROFILES = {**conf.PROFILES}",
    "conf.settings.tags = [n]",
    "conf.settings.extra = {'n': n}",
    "vars(conf.settings).pop('extra', None)",
    "user.RATE = n",
    "conf.HANDLERS[f'own{n}'] = n",
    "conf.LAYERS['a'] = n",
    "conf.COUNTS = collections.defaultdict(random.choice([int, list]))",
    "looks.append(importlib.import_module(f'plugin{n}').look)",
]
random.seed(int(os.environ["SEED"]))
looks, done = [conf.look, user.look], []

def step():
    done.append((random.choice(STEPS), n := random.randint(1, 3)))
    exec(done[-1][0], globals(), {"n": n})

def check(q):
    for look in random.sample(looks, random.randint(1, len(looks))):
        done.append(look.__module__)
        assert (seen := q.submit(look).result()) == look(), (seen, look(), done)

for _ in range(2):
    with callq.TaskQueue(1) as q:
        done.append("a new queue")
        for _ in range(12):
            for _ in range(random.randint(1, 2)):
                step()
            check(q)
"""


@pytest.mark.parametrize("seed", [111, *map(slow, range(12))])
def test_a_task_reads_what_a_direct_call_reads(tmp_path, seed):
    write(tmp_path / "shop", __init__="from .conf import SIZES, settings", conf=CONF)
    write(tmp_path, user=USER, plugin1=PLUGIN, plugin2=PLUGIN, plugin3=PLUGIN)
    run_script(tmp_path, PROGRAM, env={"SEED": str(seed)})
