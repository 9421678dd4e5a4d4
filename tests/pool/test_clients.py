"""Two clients, each with its own `__main__`, share one pool of real workers."""

from support import run_script

SCRIPT = '''
import os, pickle, sys, types
import callq
from callq.plugins import make_backend
from callq.pool import Policy, Pool, ThreadMailbox
from callq.queue.client import Client
from callq.wire.requests import NO_TERMS, Close

SOURCE = """
import os, pickle
NAME, COUNT = {!r}, 0
class Tag:
    owner = NAME
def task(shared):
    global COUNT
    COUNT += 1
    return NAME, COUNT, pickle.loads(pickle.dumps(Tag())), shared, os.getpid()
"""

backend = make_backend("subprocess")
backend.open()
mailbox = ThreadMailbox(Pool(backend, Policy(1, window=8)))
mains, clients, views, handles = {}, {}, {}, {}
for name in ("alice", "bob"):
    mains[name] = types.ModuleType("__main__")
    exec(SOURCE.format(name), vars(mains[name]))
    clients[name] = Client(mailbox, backend)
    clients[name].join(None, None)
    views[name] = callq.View(clients[name], NO_TERMS)
    handles[name] = clients[name].sender.share(f"{name}'s")
mailbox.start()
me = sys.modules["__main__"]

def submit(name):
    sys.modules["__main__"] = mains[name]
    return name, views[name].submit(mains[name].task, handles[name])

counts, pids = {"alice": 0, "bob": 0}, set()
for name, future in [submit(name) for name in ("alice", "bob", "bob") * 20]:
    counts[name] += 1
    seen, count, tag, shared, pid = future.result(30)
    assert (seen, count, type(tag), shared) == (name, counts[name], mains[name].Tag, f"{name}'s")
    pids.add(pid)
assert len(pids) == 1

clients["alice"].close(Close(clients["alice"].id))
clients["alice"].wait()
assert submit("bob")[1].result(30)[:2] == ("bob", 41)
clients["bob"].close(Close(clients["bob"].id))
clients["bob"].wait()
print("done")
'''


def test_two_clients_keep_their_globals_classes_and_shared_objects_apart(tmp_path):
    assert run_script(tmp_path, SCRIPT).stdout == "done\n"
