"""The pool, with a fake backend and a clock that the test moves."""

import sys

import pytest

from callq.backend import Backend, Joined, Lost, Printed, Spoke
from callq.pool import Policy, Pool
from callq.wire import messages, notices, requests
from callq.wire.messages import SIGNAL, decode, encode
from callq.wire.notices import Cause
from callq.wire.requests import Submit, Terms

ALICE, BOB = 1000, 2000


class FakeBackend(Backend):
    """Its workers join at once and finish control tasks at once. The test does the rest."""

    can_interrupt = can_kill = can_send_ahead = True

    def __init__(self):
        self.events, self.orders, self.signals = [], {}, []
        self.started, self.paused, self.killed = {}, set(), []

    def launch(self, launch):
        self.orders[launch.identity], self.started[launch.identity] = [], 0
        self.events.append(Joined(launch.identity, 100 + launch.identity))

    def send(self, identity, orders):
        for number, head, _ in orders:
            kind, *_, call = decode(head)
            if kind == messages.STOP:
                self.events.append(Lost(identity, 0))
            elif kind == messages.CONFIGURE:
                self.reply(identity, number)
            else:
                self.orders[identity].append((number, kind, call))

    def begin(self, identity):
        number, _, call = self.orders[identity].pop(0)
        self.started[identity] = number
        return number, call

    def say(self, identity, number, *content):
        self.events.append(Spoke(identity, [(number, encode(content), ())]))

    def reply(self, identity, number, value=None):
        self.say(identity, number, messages.REPLY, 1e-6, None, 0, value)

    def revoke(self, identity):
        self.orders[identity].clear()
        return self.started[identity]

    def signal(self, identity, data):
        self.signals.append((identity, *SIGNAL.unpack(data)))

    def pause_output(self, identity, paused):
        (self.paused.add if paused else self.paused.discard)(identity)

    def kill(self, identity, gently=False):
        self.killed.append(identity)
        self.events.append(Lost(identity, -9, self.started[identity]))

    def poll(self, timeout):
        events, self.events = self.events, []
        return events

    def wake(self):
        pass

    def close(self):
        pass


class Rig:
    def __init__(self, size=1, **policy):
        self.now, self.backend, self.notices = 0.0, FakeBackend(), []
        self.pool = Pool(self.backend, Policy(size, **policy), clock=lambda: self.now)
        self.step(requests.Join(ALICE, {}))

    def step(self, *asked, seconds=0.0):
        self.now += seconds
        self.notices += self.pool.step(self.backend.poll(0), asked)
        while self.backend.events:
            self.notices += self.pool.step(self.backend.poll(0), ())

    def submit(self, id, client=ALICE, kind=messages.CALL, shared=(), **terms):
        self.step(Submit(client, id, id, (), shared, Terms(**terms), kind))

    def finish(self, identity=1):
        """Returns the id of the task that ran."""
        number, call = self.backend.begin(identity)
        self.backend.reply(identity, number, call)
        self.step()
        return call

    def ended(self):
        return {n.id: n.cause for n in self.notices if isinstance(n, notices.Ended)}


def test_a_timeout_counts_from_the_start_and_a_deaf_task_costs_its_worker():
    rig = Rig(grace=10.0)
    rig.submit(1, timeout=5.0)
    number, _ = rig.backend.begin(1)
    rig.step(seconds=100)  # it is still importing
    rig.backend.say(1, number, messages.STARTED, None)
    rig.step()
    assert rig.pool.seconds_until_due() == 5
    rig.step(seconds=4.9)
    assert rig.backend.signals == []
    rig.step(seconds=0.1)
    assert rig.backend.signals == [(1, messages.INTERRUPT, number, 0)]
    rig.step(seconds=10)
    assert (rig.backend.killed, rig.ended()) == ([1], {1: Cause.TIMED_OUT})
    assert rig.pool.seconds_until_due() is None


def test_a_task_that_was_written_to_a_worker_just_found_dead_runs_elsewhere():
    rig = Rig()
    rig.backend.lend = lambda identity: lambda message: iter([None, None])
    loan = rig.pool.lend()
    rig.backend.events.append(Lost(1, -9))
    assert loan.take(requests.Submit(ALICE, 1))
    rig.pool.end_loan(loan)
    rig.step()
    rig.finish(identity=2)
    assert rig.ended() == {1: None}


def test_an_urgent_task_goes_before_those_that_were_sent_ahead():
    rig = Rig(window=8)
    for id in range(1, 20):
        rig.submit(id, priority=-1)
    rig.finish()
    number, _ = rig.backend.begin(1)
    assert len(rig.backend.orders[1]) > 1
    rig.submit(99)
    rig.backend.reply(1, number)
    rig.step()
    assert [rig.finish() for _ in range(3)] == [99, 3, 4]


def test_work_behind_a_slow_task_is_taken_back():
    rig = Rig(window=8)
    for id in range(1, 20):
        rig.submit(id)
    rig.finish()
    rig.backend.begin(1)
    rig.step(seconds=0.019)
    assert rig.backend.orders[1]
    rig.step(seconds=0.002)
    assert not rig.backend.orders[1]


def test_a_reply_finds_its_task_by_number():
    rig = Rig(window=8)
    for id in range(1, 20):
        rig.submit(id)
    rig.finish()
    first, second = rig.backend.begin(1), rig.backend.begin(1)
    rig.backend.reply(1, *second)
    rig.backend.reply(1, *second)
    rig.backend.reply(1, *first)
    rig.step()
    ends = [(n.id, n.detail.outcome) for n in rig.notices if isinstance(n, notices.Ended)]
    assert ends == [(1, 1), (3, 3), (2, 2)]


def test_a_shared_object_goes_to_a_worker_once_and_is_then_forgotten():
    rig = Rig()
    rig.step(requests.Share(ALICE, 7, b"pickle", ()))
    rig.submit(1, shared=[7])
    assert rig.backend.begin(1) == (0, (7, b"pickle", None))
    rig.finish()
    rig.submit(2, shared=[7])
    assert rig.finish() == 2
    rig.step(requests.Unshare(ALICE, 7))
    assert [kind for _, kind, _ in rig.backend.orders[1]] == [messages.FORGET]


@pytest.mark.parametrize("reads", [True, False])
def test_a_shutdown_stops_a_stream_only_if_nobody_reads_it(reads):
    rig = Rig()
    rig.submit(1, kind=messages.STREAM)
    number, _ = rig.backend.begin(1)
    for item in range(messages.STREAM_WINDOW):
        rig.backend.say(1, number, messages.ITEM, item)
    rig.step(seconds=1000)
    rig.step(requests.Close(ALICE), requests.Hurry(ALICE, [1]))
    for taken in range(1, 4):
        rig.step(*[requests.Taken(ALICE, 1, taken)] * reads, seconds=0.6)
    assert rig.backend.signals == [(1, messages.INTERRUPT, number, 0)] * (not reads)


def test_a_congested_client_pauses_a_worker_until_its_task_must_stop():
    rig = Rig()
    rig.submit(1)
    rig.backend.begin(1)
    rig.step(requests.Congested(ALICE, True))
    rig.backend.events.append(Printed(1, 1, b"line\n"))
    rig.step()
    assert rig.backend.paused == {1}
    rig.step(requests.Withdraw(ALICE, [1], interrupt=True))
    assert not rig.backend.paused
    rig.backend.events.append(Printed(1, 1, b"it will not stop\n" * 100_000))
    rig.step()
    assert rig.backend.paused == {1}
    rig.step(requests.Congested(ALICE, False))
    assert not rig.backend.paused


def test_after_an_error_tasks_stop_waiting_for_workers_that_never_come():
    rig = Rig(prompt=False, dormant=True)
    rig.backend.launch = lambda launch: rig.backend.started.update({launch.identity: 0})
    rig.submit(1)
    rig.step(requests.Close(ALICE, failed=True))
    rig.step(seconds=4.9)
    assert not rig.ended()
    rig.step(seconds=0.2)
    assert (rig.ended(), rig.pool.is_over) == ({1: Cause.CANCELLED}, True)


def test_one_client_closes_while_the_other_goes_on():
    rig = Rig()
    rig.step(requests.Join(BOB, {}))
    rig.submit(ALICE + 1)
    number, _ = rig.backend.begin(1)
    rig.submit(BOB + 1, BOB)
    rig.submit(ALICE + 2)
    rig.step(requests.Close(ALICE, cancel=True))
    rig.backend.reply(1, number)
    rig.step()
    assert rig.finish() == BOB + 1
    assert [(type(n).__name__, n.client) for n in rig.notices] == [
        ("WorkerChanged", ALICE),
        ("Ended", ALICE),
        ("Ended", ALICE),
        ("Closed", ALICE),
        ("Ended", BOB),
    ]
    assert not rig.pool.is_over
    rig.step(requests.Close(BOB))
    assert rig.pool.is_over


@pytest.mark.parametrize("size", [1, 2])
def test_a_restart_gets_its_turn_among_coroutines_that_always_overlap(size):
    rig, running = Rig(size, concurrency=64), []
    rig.submit(1)
    for id in range(2, 200):
        for identity, orders in list(rig.backend.orders.items()):
            while orders:
                number, _ = rig.backend.begin(identity)
                running.append((rig.now + 3, identity, number))
                rig.backend.say(identity, number, messages.DETACHED, None)
                rig.step()
        while running and running[0][0] <= rig.now:
            rig.backend.say(*running.pop(0)[1:], messages.REPLY, 3.0, None, 0, None)
        rig.step(*[requests.Restart(ALICE)] * (id == 10), seconds=0.25)
        rig.submit(id)
    assert len(rig.backend.orders) == 2 * size


def test_a_surplus_worker_stays_for_an_item_that_waits_for_a_fuller_batch():
    rig = Rig(2)
    rig.submit(1, kind=messages.BATCH, pin=1, batching=requests.Batching(b"", 2, 5.0, True))
    rig.notices += rig.pool.step((), [requests.Resize(ALICE, 1)])
    assert not rig.backend.events


def test_a_worker_may_leave_with_a_step_in_hand_as_its_stage_is_dropped():
    rig = Rig(2, window=8)
    rig.submit(1, pin=0)
    rig.submit(2, pin=1)
    rig.finish(2)
    build = requests.SetUp(ALICE, Submit(ALICE, 3, (3, 3, None), kind=messages.BUILD), 3)
    rig.pool.step((), [build, requests.Release(ALICE, 3), requests.Close(ALICE)])
    rig.backend.say(1, 0, messages.OVER_MEMORY, None)
    rig.backend.reply(1, rig.backend.begin(1)[0])
    rig.pool.step(rig.backend.poll(0), ())
    for event in reversed(rig.backend.poll(0)):
        rig.pool.step([event], ())
    assert rig.pool.is_over


@pytest.mark.parametrize("policy", [{}, {"most_tasks": 2}], ids=["lasting", "recycled"])
def test_a_lent_task_that_is_first_heard_of_with_its_reply_counts_like_any_other(policy):
    rig = Rig(**policy)
    rig.backend.lend = lambda identity: lambda message: iter([None, None])
    for id in (1, 2):
        loan = rig.pool.lend()
        assert loan.take(requests.Submit(ALICE, id))
        rig.backend.reply(loan.identity, loan.number)
        rig.pool.end_loan(loan)
        rig.step()
    rig.submit(3)
    assert rig.finish(identity=2 if policy else 1) == 3
    rig.step(requests.GetStatus(ALICE, 4))
    assert (rig.ended(), rig.notices[-1].value.finished) == (dict.fromkeys([1, 2, 3]), 3)


def test_items_that_wait_in_many_batchers_cost_the_same_each():
    def calls_for(count):
        def note(*_):
            calls[0] += 1

        rig, calls = Rig(), [0]
        sys.setprofile(note)
        try:
            for id in range(1, count + 1):
                terms = Terms(batching=requests.Batching(b"%d" % id, 4, 0.0, True))
                rig.step(Submit(ALICE, id, (None, 0, None), terms=terms, kind=messages.BATCH))
            for _ in range(count):
                rig.backend.reply(1, rig.backend.begin(1)[0], [(None, None, 0)])
                rig.step()
        finally:
            sys.setprofile(None)
        assert list(rig.ended()) == list(range(1, count + 1))
        return calls[0]

    assert calls_for(500) < 11 * calls_for(50)


def test_tasks_that_expired_while_the_pool_was_stalled_never_start_and_fill_no_place():
    rig = Rig(most_pending=2)
    late = [Submit(ALICE, id, id, terms=Terms(deadline=1.0), expires=1.0) for id in range(1, 5)]
    rig.step(*late, Submit(ALICE, 5, 5), seconds=10)
    assert rig.finish() == 5
    assert rig.ended() == dict.fromkeys(range(1, 5), Cause.EXPIRED) | {5: None}
