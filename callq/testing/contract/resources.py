"""Each worker builds its own objects, and swaps them without stalling anybody."""

import os
import time
from typing import Any

import pytest

import callq
from callq.testing.contract.base import Base, Make
from callq.testing.tasks import PATIENCE, Gate, Model, eventually, throw


def versions(q: callq.TaskQueue, model: Model) -> list[str]:
    return [future.result() for future in q.broadcast(model.version)]


def pids(q: callq.TaskQueue) -> list[int]:
    return [worker.pid for worker in q.status().workers if worker.pid]


class Resources(Base):
    def test_a_resource_is_built_once_in_each_worker_and_keeps_its_state(self, make: Make) -> None:
        q = make()
        first, second = q.resource(Model, "first"), q.resource(Model, name="second")
        assert [q.submit(first.count).result() for _ in range(3)] == [1, 2, 3]
        assert q.session().submit(second.count).result() == 1
        assert list(q.map(Model.version, [first, second])) == ["first", "second"]
        assert list(q.stream(first.words, 2)) == ["first", "first"]
        assert q.submit(lambda models: models[0].calls, [first]).result() == 3
        with pytest.raises(TypeError, match="submit it"):
            first.count()
        q.restart()
        assert q.submit(first.count).result() == 1

    def test_replacing_a_setup_on_one_resource_keeps_those_on_another(self, make: Make) -> None:
        q = make()
        first, second = q.resource(lambda: [0]), q.resource(lambda: [0])
        q.setup(first.append, 1)
        q.setup(second.append, 2)
        q.setup(second.append, 3, replace=True).result()
        q.restart()
        q.ready().result()
        assert q.submit(repr, (first, second)).result() == "([0, 1], [0, 3])"

    def test_a_factory_that_raises_fails_only_its_users(self, make: Make) -> None:
        q = make(2)
        broken: Any = q.resource(throw, FileNotFoundError("no weights"))
        sound = q.resource(Model, "sound")
        for _ in range(2):
            q.ready().result(PATIENCE)
            error = q.submit(broken.version).exception()
            assert isinstance(error, callq.ResourceError)
            assert repr(error.__cause__) == "FileNotFoundError('no weights')"
            assert set(versions(q, sound)) == {"sound"}
            q.restart()
        q.swap(broken, Model, "mended").result()
        assert set(versions(q, broken)) == {"mended"}

    def test_a_factory_that_failed_is_tried_again_and_shown(self, make: Make, gate: Gate) -> None:
        def mount() -> Model:
            return Model("mounted") if gate.is_marked("mounted") else throw(OSError("no volume"))

        q = make()
        model = q.resource(mount)
        assert isinstance(q.submit(model.version).exception(), callq.ResourceError)
        status = q.status()
        assert not status.ready
        assert status.resources == [callq.ResourceStatus("mount", 0, "OSError: no volume")]
        gate.mark("mounted")
        eventually(lambda: q.status().ready)
        assert q.status().resources == [callq.ResourceStatus("mount", 1, None)]
        assert q.submit(model.version).result() == "mounted"

    def test_a_factory_that_overruns_fails_its_users(self, make: Make) -> None:
        q = make()
        late = q.options(timeout=0.05).resource(time.sleep, 0.3)
        with pytest.raises(callq.ResourceError, match="TaskTimeout: the factory ran past"):
            q.submit(repr, late).result()

    def test_once_it_serves_a_new_resource_is_built_on_half_of_the_workers_at_a_time(
        self, make: Make, gate: Gate
    ) -> None:
        def slowly() -> Model:
            gate.mark(f"building{callq.current().worker}")
            gate.hold()
            return Model("new")

        q = make(2, needs="background")
        old = q.resource(Model, "old")
        assert versions(q, old) == ["old", "old"]
        new = q.resource(slowly)
        waiting = [q.submit(new.version), q.batched(new.embed, max_size=2).submit("a")]
        everywhere, later = q.broadcast(new.version), q.resource(Model, "later")
        gate.wait_for()
        assert {q.submit(old.version).result() for _ in range(20)} == {"old"}
        assert gate.is_marked("building0") != gate.is_marked("building1")
        assert not q.status().ready
        gate.open()
        assert [each.result() for each in waiting + everywhere] == ["new", "new:a", "new", "new"]
        assert versions(q, later) == ["later", "later"]

    def test_a_factory_that_crashes_fails_only_its_users(self, make: Make) -> None:
        q = make(needs="processes")
        broken: Any = q.resource(os._exit, 7)
        error = q.submit(broken.version).exception()
        assert isinstance(error, callq.ResourceError)
        assert isinstance(error.__cause__, callq.WorkerCrashed)
        assert (error.__cause__.exitcode, q.submit(abs, -1).result()) == (7, 1)

    def test_a_dropped_resource_is_freed(self, make: Make, gate: Gate) -> None:
        q, script = make(), dict[str, Any](__name__="script")
        exec("def version(): return MODEL.version()", script)
        script["MODEL"] = q.resource(Model, "dropped", gate)
        last = q.submit(script["version"])
        del script["MODEL"]
        assert last.result() == "dropped"
        eventually(lambda: q.submit(abs, 0).result() or gate.is_marked("freed dropped"))

    def test_a_swap_reaches_handles_wherever_they_are(self, make: Make, gate: Gate) -> None:
        q, script = make(2), dict[str, Any](__name__="script")
        model = q.resource(Model, "old", gate)
        script |= {"MODEL": model, "VERSION": model.version, "ALL": {"one": [model]}}
        script |= {"ALIAS": script["ALL"]["one"], "SHARED": q.share([model])}
        names = "MODEL.name, VERSION(), ALL['one'][0].name, ALIAS[0].name, SHARED[0].name"
        exec(f"def seen(): return {{{names}}}", script)
        assert {name for f in q.broadcast(script["seen"]) for name in f.result()} == {"old"}
        assert q.swap(model, Model, "new").result() is None
        assert {name for f in q.broadcast(script["seen"]) for name in f.result()} == {"new"}
        gate.wait_for("freed old")
        q.restart()
        assert set(versions(q, model)) == {"new"}

    def test_a_swap_that_would_leave_the_old_version_in_use_is_refused(self, make: Make) -> None:
        q = make()
        model = q.resource(Model, "old")
        with pytest.raises(ValueError, match="from the old one"):
            q.swap(model, lambda old: old, model)
        holder = q.resource(dict, inner=[model])
        with pytest.raises(ValueError, match="factory uses it"):
            q.swap(model, Model, "new")
        del holder
        q.swap(model, Model, "new").result()
        assert versions(q, model) == ["new"]

    def test_a_swap_goes_one_worker_at_a_time_and_waits_only_for_a_long_task(
        self, make: Make, gate: Gate
    ) -> None:
        def slowly() -> Model:
            gate.mark(f"building{callq.current().worker}")
            gate.wait_for(f"go{callq.current().worker}")
            return Model("new")

        q = make(3, needs="background")
        model = q.resource(Model, "old")
        stream = q.options(worker=0).stream(model.words, 100)
        assert next(stream) == "old"
        eventually(lambda: [w.state for w in q.status().workers] == ["busy", "idle", "idle"])
        swap = q.swap(model, slowly)
        gate.wait_for("building1")
        assert {q.submit(model.version).result() for _ in range(20)} == {"old"}
        assert not gate.is_marked("building2")
        gate.mark("go1")
        gate.wait_for("building2")
        assert {q.submit(model.version).result() for _ in range(20)} == {"new"}
        gate.mark("go2")
        gate.mark("go0")
        assert q.options(worker=2).submit(model.version).result() == "new"
        assert not swap.done()
        assert set(stream) == {"old"}
        swap.result()
        assert versions(q, model) == ["new"] * 3

    def test_a_failed_swap_is_undone_and_restarts_nobody(self, make: Make) -> None:
        def picky() -> Model:
            if callq.current().worker == 1:
                raise MemoryError("too big")
            return Model("new")

        q = make(2, needs="background")
        model = q.resource(Model, "old")
        counts, before = [future.result() for future in q.broadcast(model.count)], pids(q)
        with pytest.raises(MemoryError, match="too big"):
            q.swap(model, picky).result()
        assert versions(q, model) == ["old", "old"]
        assert (counts, [f.result() for f in q.broadcast(model.count)]) == ([1, 1], [2, 2])
        assert pids(q) == before

    def test_a_swap_can_time_out_or_be_interrupted(self, make: Make, gate: Gate) -> None:
        q = make(2, needs="interrupts")
        model, before = q.resource(Model, "old"), pids(q)
        late = q.options(timeout=0.05).swap(model, lambda: Model(gate.hold("late")))
        assert isinstance(late.exception(), callq.TaskTimeout)
        stuck = q.swap(model, lambda: Model(gate.hold()))
        gate.wait_for()
        assert stuck.interrupt()
        assert isinstance(stuck.exception(), callq.TaskInterrupted)
        assert (versions(q, model), pids(q)) == (["old", "old"], before)
