"""Resources, swaps and restarts, where they meet set-ups, crashes and each other."""

from callq.testing.tasks import PATIENCE, Model, load, model


def after_a_restart(q, fn):
    q.restart()
    q.ready().result(PATIENCE)
    return [future.result(PATIENCE) for future in q.broadcast(fn)]


def test_a_later_worker_builds_a_swapped_resource_after_what_came_before_the_swap(make):
    q = make()
    swapped, words = q.resource(Model, "old"), q.resource(Model, "words")
    q.setup(load, "settings")
    q.swap(swapped, lambda given: Model(f"{given.name} and {model()}"), words).result(PATIENCE)
    assert after_a_restart(q, swapped.version) == ["words and settings"]


def test_a_later_worker_builds_a_swapped_resource_before_the_setups_that_use_it(make):
    q = make()
    swapped = q.resource(Model, "old")
    q.setup(swapped.count)
    words = q.resource(Model, "words")
    q.swap(swapped, lambda given: Model(given.name), words).result(PATIENCE)
    assert after_a_restart(q, swapped.version) == ["words"]
