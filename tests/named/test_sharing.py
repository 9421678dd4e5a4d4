"""Several processes use one pool as if each had it to itself."""

import pytest
from support import wait_until

MODEL = """
    q = callq.TaskQueue(2, name="pool", initializer=lib.note, initargs=["started"])
    model = q.resource(lib.Model, "small", tags={"a", "b", "c", "d"})
"""
VERSION = "q.submit(model.version).result()"


@pytest.mark.slow
def test_ten_that_ask_at_once_share_one_pool_and_one_model(project):
    clients = [project.client(MODEL) for _ in range(10)]
    assert len({tuple(client.pids()) for client in clients}) == 1
    assert [client(VERSION) for client in clients] == ["small"] * 10
    assert sorted(project.notes()) == ["built small"] * 2 + ["started"] * 2


def test_a_swap_reaches_every_client_and_outlasts_the_one_that_made_it(project):
    first, second = project.client(MODEL), project.client(MODEL)
    first('q.swap(model, lib.Model, "large").result()')
    assert second(VERSION) == "large"
    first.end()
    second.process.kill()
    recycled = project.client(MODEL)
    assert recycled(VERSION) == "large"
    assert recycled(f"q.restart(); q.ready().result(); {VERSION}") == "large"
    assert recycled('q.submit(q.resource(lib.Model, "other").version).result()') == "other"
    assert project.notes().count("built small") == 2


@pytest.mark.slow
def test_workers_free_what_a_freed_swap_took_and_it_comes_back_with_the_swap(project):
    client, names = project.client(MODEL), "[each.name for each in q.status().resources]"
    client("words = q.resource(lib.Model, 'words'); 0")
    client("q.swap(model, lambda given: lib.Model(f'with {given.name}'), words).result()")
    client("del model, words; 0")
    wait_until(lambda: client(names) == [])
    client.pool().kill()
    wait_until(lambda: client("q.submit(abs, 1).result()") == 1)
    again = "model = q.resource(lib.Model, 'small', tags=set('abcd'))"
    assert client(f"{again}; {VERSION}") == "with words"


def test_a_set_up_and_its_shared_object_outlast_their_client(project):
    first, second = project.client(), project.client()
    second.pids()
    first('import numpy; q.setup(lib.keep, "table", q.share(numpy.ones(1 << 18))).result()')
    first.end()
    read = 'q.submit(lambda: lib.kept("table").sum()).result()'
    assert second(f"q.restart(); q.ready().result(); {read}") == 1 << 18


def test_a_resource_that_another_clients_set_up_uses_is_not_swapped(project):
    first, second = project.client(MODEL), project.client(MODEL)
    first('q.setup(lib.keep, "model", model).result()')
    assert "cannot be swapped" in second('q.swap(model, lib.Model, "large").result()')
    assert first(VERSION) == "small"


def test_a_new_client_tries_a_factory_that_has_only_failed(project):
    source = 'q = callq.TaskQueue(1, name="pool"); file = q.resource(open, "weights")'
    first = project.client(source)
    assert first("q.submit(file.read).result()").startswith("ResourceError")
    project.write("weights", "here")
    assert project.client(source)("q.submit(file.read).result()") == "here"


def test_clients_of_one_script_share_what_it_loaded_and_keep_their_own_globals(project):
    source = """
        import asyncio, dataclasses
        WHO, CACHE, MODEL = sys.argv[1], {}, None
        @dataclasses.dataclass
        class Thing:
            name: str
        def load():
            global MODEL
            lib.note("loaded")
            CACHE["key"], MODEL = "filled", Thing("model")
        def read():
            return WHO, CACHE, MODEL
        async def who():
            lib.note(f"began {WHO}")
            while not os.path.exists("open"):
                await asyncio.sleep(0.005)
            return WHO
        q = callq.TaskQueue(1, name="pool", initializer=load, concurrency=4)
    """
    clients = {name: project.client(source, name) for name in ("alice", "bob")}
    for name in ("alice", "bob", "alice", "bob"):
        check = f'q.submit(read).result() == ("{name}", {{"key": "filled"}}, Thing("model"))'
        assert clients[name](check) is True
    clients["alice"]("future = q.submit(who); 0")
    wait_until(lambda: "began alice" in project.notes())
    clients["bob"]("future = q.submit(who); 0")
    wait_until(lambda: clients["bob"]("future.running()"))
    project.write("open", "")
    assert [client("future.result()") for client in clients.values()] == ["alice", "bob"]
    assert project.notes().count("loaded") == 1


def test_different_scripts_keep_their_globals_apart_and_their_edits_of_a_module(project):
    project.write("config.py", 'SETTINGS = {"rate": 0}\ndef rate(): return SETTINGS["rate"]')
    source = """
        from config import SETTINGS, rate
        SETTINGS["rate"], COUNT = sys.argv[1], 0
        def count():
            global COUNT
            COUNT += 1
            return COUNT, rate(), SETTINGS["rate"]
        q = callq.TaskQueue(1, name="pool")
    """
    clients = {name: project.client(source, name, script=f"{name}.py") for name in "ab"}
    assert clients["a"].pids() == clients["b"].pids()
    seen = [clients[name]("q.submit(count).result()") for name in "abab"]
    assert seen == [[1, "a", "a"], [1, "b", "b"], [2, "a", "a"], [2, "b", "b"]]


def test_priorities_span_clients_and_equals_take_turns(project):
    first, second = project.client(), project.client()
    first("held = q.submit(lib.hold); 0")
    wait_until(lambda: project.has("task"))
    # A timeout keeps a task from being sent ahead, so the order is exact.
    submit = "fs = [q.options(timeout=60, priority={}).submit(lib.note, {!r}) for _ in range({})]"
    first(submit.format(0, "a", 6) + "; q.status()")
    second(submit.format(0, "b", 2) + "; " + submit.format(1, "urgent", 1) + "; q.status()")
    project.write("open", "")
    first("[f.result() for f in fs]")
    assert project.notes() == ["urgent", "a", "b", "a", "b", "a", "a", "a", "a"]


@pytest.mark.slow
def test_a_backlog_of_short_tasks_or_a_map_starves_nobody(project):
    first, second = project.client(), project.client()
    second.pids()
    for backlog in (
        "[q.submit(time.sleep, 1e-3) for _ in r]",
        "q.map(time.sleep, [1e-3] * len(r))",
    ):
        first(f"r = range(50_000); kept = {backlog}; q.status()")
        assert second("q.submit(abs, -1).result()") == 1
        assert first("q.cancel_all()") > 25_000


def test_max_pending_and_batches_span_clients(project):
    source = """
        q = callq.TaskQueue(1, name="pool", max_pending=3)
        sizes = q.batched(q.resource(lib.Model, "small").sizes, max_size=8)
    """
    first, second = project.client(source), project.client(source)
    second.pids()
    first("held = q.submit(lib.hold); 0")
    wait_until(lambda: project.has("task"))
    first("fs = [sizes.submit(n) for n in range(2)]; 0")
    second("fs = [sizes.submit(2)]; 0")
    assert second("sizes.submit(3)").startswith("QueueFull")
    project.write("open", "")
    assert [client("[f.result() for f in fs]") for client in (first, second)] == [[3, 3], [3]]


def test_output_and_logs_go_to_the_tasks_own_client(project):
    clients = {name: project.client() for name in ("alice", "bob")}
    for client in clients.values():
        client.pids()
    for name, client in clients.items():
        client.send(
            f"len([f.result() for f in [q.submit(lib.speak, {name!r}) for _ in range(500)]])"
        )
    for name, client in clients.items():
        assert client.receive() == 500
        expected = [f"[callq worker 0] {name}"] * 1000 + [f"log {name}"] * 500
        assert sorted(client.output.splitlines()) == expected


def test_a_stopped_client_holds_up_nobody_else(project):
    first, second = project.client(), project.client()
    second.pids()
    first.send(
        "f = q.submit(lambda: lib.hold() or bytes(1 << 25)); q.status(); os.kill(os.getpid(), 19)"
    )
    wait_until(lambda: project.has("task"))
    project.write("open", "")
    assert second('q.submit(lib.speak, "heard").result(); 1') == 1
    first.process.send_signal(18)
    first.receive()
    assert first("len(f.result())") == 1 << 25


def test_a_resize_is_known_to_every_client(project):
    first, second = project.client(), project.client()
    second.pids()
    first("q.resize(2); q.ready().result()")
    assert second("q.status(); q.options(worker=1).submit(abs, -1).result()") == 1
    assert project.client()("q.status(); q.max_workers") == 2


def test_a_reloaded_process_with_new_weights_does_not_stop_the_old_ones_serving(project):
    source = """
        def load(version):
            return lib.Model(version) if version == "old" else lib.hold() or lib.Model(version)
        q = callq.TaskQueue(2, name="pool")
        model = q.resource(load, sys.argv[1])
    """
    old = project.client(source, "old")
    old.pids()
    new = project.client(source, "new")
    new("first = q.broadcast(model.version); 0")
    wait_until(lambda: project.has("task"))
    assert old("q.options(deadline=30).submit(model.version).result()") == "old"
    project.write("open", "")
    assert new("[future.result() for future in first]") == ["new", "new"]


@pytest.mark.slow
def test_a_variable_that_importing_torch_sets_does_not_load_the_model_twice(project):
    pytest.importorskip("torch")
    source = """
        def load():
            import torch._dynamo
            return os.getpid()
        sys.argv[1:] and load()
        q = callq.TaskQueue(1, name="pool")
        model = q.resource(load)
    """
    where = "q.submit(int, model).result()"
    assert project.client(source)(where) == project.client(source, "has torch")(where)
