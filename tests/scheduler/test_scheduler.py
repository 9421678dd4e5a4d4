"""The scheduler against a model of workers, their token pipes and their delayed replies.

The model sees only what a pool sees: the events that go in, and the actions that come out. One
client does everything, and guests come, submit and go, as the clients of a named pool do.

Distant workers get a recall at some later step, or never, and their answer waits among their
replies. Their machine may be lost too, with all that it had yet to say.
"""

import itertools
from collections import Counter, deque

import hypothesis.strategies as st
import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from callq.backend import Joined, Leaving, Recalled
from callq.scheduler import Policy, Scheduler, affinity, events
from callq.scheduler.model import Worker
from callq.wire import messages, notices, requests
from callq.wire.notices import Cause, Reply, WorkerExit
from callq.wire.requests import Items, RetryPolicy, SessionKey, Submit, Terms

CLIENT, GRACE = 1, 2.0
pick = st.integers(0, 50)


@pytest.fixture(autouse=True, scope="module")
def sets_of_workers_keep_one_order():
    """Hypothesis replays its runs, and the addresses of objects differ from one to the next."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Worker, "__hash__", lambda worker: worker.identity)
        yield


class Process:
    """Takes a token, then discards messages up to that token's."""

    def __init__(self, identity, index):
        self.identity, self.index = identity, index
        self.joined = self.doomed = self.dismissed = False
        self.messages, self.tokens, self.replies = deque(), deque(), deque()
        self.granted = 0
        self.running = None
        self.interrupted = {}  # by number: when
        self.applied = []  # the set-ups that it has run
        self.settings = {}  # by client
        self.tried = set()  # the resources whose factory it has run
        self.last_heard = 0.0
        self.is_recalled = False  # the recall is on its way here

    def send(self, number, request, items):
        assert self.joined and not self.dismissed
        assert number == self.granted + 1
        self.receive_recall()
        self.granted = number
        self.messages.append((number, request, items))
        self.tokens.append(number)

    def last_started(self):
        return self.tokens[0] - 1 if self.tokens else self.granted

    def drain(self):
        last_started = self.last_started()
        self.tokens.clear()
        return last_started

    def receive_recall(self):
        if self.is_recalled:
            self.is_recalled = False
            self.replies.append(Recalled(self.identity, self.drain() if self.tokens else None))

    def owes_an_answer(self):
        return self.is_recalled or any(type(each) is Recalled for each in self.replies)

    def take(self):
        token = self.tokens.popleft()
        while (message := self.messages.popleft())[0] != token:
            pass
        return message

    def unstarted(self):
        return [request for number, request, _ in self.messages if number in self.tokens]

    def withheld(self):
        """Those too that it has given up, until the scheduler hears so."""
        return [each[1] for each in self.messages] if self.owes_an_answer() else self.unstarted()

    def holds(self):
        return bool(self.running or self.tokens or Reply in map(type, self.replies))


class Pool(RuleBasedStateMachine):
    distant = False

    @initialize(
        size=st.integers(1, 3),
        window=st.sampled_from([1, 8, 8]),
        idle=st.sampled_from([None, None, 1.0]),
        most=st.sampled_from([None, None, None, 2]),
        prompt=st.booleans(),
    )
    def start(self, size, window, idle, most, prompt=True):
        policy = Policy(size, 0, idle, most, grace=GRACE, window=1 if most else window)
        policy = policy._replace(distant=self.distant, prompt=prompt)
        self.scheduler, self.now, self.size = Scheduler(policy), 0.0, size
        self.ids = itertools.count(1)
        self.processes, self.sessions, self.answers = [], {}, {}
        self.submitted, self.after = {}, {}  # by id: the request, and the set-ups before it
        self.times = {}  # by id: when it was submitted
        self.units = set()  # (id, item) of everything submitted
        self.starts, self.ends, self.said_started = Counter(), {}, set()
        self.setups, self.settings, self.settings_at = [0], 0, {}
        self.resources, self.homes = [], {}  # the second gives each session's process
        self.told = set()  # the sessions with a key that have been told of a loss
        self.closing = False
        self.cut_off, self.said_stopping = set(), set()  # ids
        self.guests, self.leaving, self.closed = [], set(), set()
        first = requests.SetUp(CLIENT, Submit(CLIENT, 0, kind=messages.SETUP))
        self.tell(requests.Join(CLIENT, self.settings, first))

    def tell(self, *happened):
        while True:
            actions, happened = self.scheduler.handle(happened, self.now), []
            for action in actions:
                happened += self.carry_out(action) or ()
            if not happened:
                return

    def ask(self, kind, *args):
        self.tell(kind(CLIENT, id := next(self.ids), *args))
        return id, self.answers.pop(id)

    def carry_out(self, action):
        identity = getattr(action, "identity", None)
        process = next((p for p in self.processes if p.identity == identity), None)
        match action:
            case events.Start(identity, index, _):
                assert all(p.index != index for p in self.processes)
                self.processes.append(Process(identity, index))
            case events.Send(_, tasks):
                for task in tasks:
                    process.send(task.number, task.request, task.items)
                process.last_heard = self.now
            case events.Recall():
                assert self.distant and not process.owes_an_answer()
                process.is_recalled = True
            case events.Revoke(identity) if self.distant:
                return [events.Revoked(identity, None)]
            case events.Revoke(identity):
                return [events.Revoked(identity, process and process.drain())]
            case events.Probe(identity, _):
                return [events.Probed(identity, process.last_started())]
            case events.Stop(_, number):
                process.send(number, None, None)
                process.dismissed = True
            case events.Kill():
                process.doomed = True
            case events.Interrupt(_, number) if process:  # it may be lost in the same round
                # A worker remembers only the highest number, so none may be one that never runs.
                assert not process.owes_an_answer() and number >= max(process.tokens, default=0)
                process.interrupted[number] = self.now
            case notices.Started(_, id):
                is_setup = self.submitted[id].kind == messages.SETUP
                assert self.starts[id, None] or is_setup or self.distant
                self.said_started.add(id)
            case notices.Answer(_, id, value):
                self.answers[id] = value
            case notices.Closed(client):
                assert client in self.leaving - self.closed or self.closing
                assert all(self.submitted[id].client != client for id, _ in self.unended())
                self.closed.add(client)
            case notices.Ended():
                self.record_end(action)
        return None

    def unended(self):
        return self.units - self.ends.keys()

    def record_end(self, ended):
        request = self.submitted[ended.id]
        assert ended.client == request.client
        for unit in units(ended.id, ended.items):
            assert unit not in self.ends
            self.ends[unit] = ended.cause
            if request.kind in (messages.SETUP, messages.BUILD):
                continue
            if ended.cause is Cause.CANCELLED:
                assert not self.starts[unit] and ended.id not in self.said_started
            if ended.cause is Cause.STATE_LOST:
                assert not self.starts[unit] or request.terms.retry
                if request.terms.key:  # only if it had state, which it may then make afresh
                    assert request.terms.session in self.homes.keys() | self.told or self.distant
                    self.homes.pop(request.terms.session, None)
                    self.told.add(request.terms.session)
            if ended.cause is Cause.CRASHED:
                assert self.starts[unit] or ended.id in self.cut_off
            assert ended.cause is not None or ended.id not in self.said_stopping

    def record(self, items=None, kind=messages.CALL, client=CLIENT, **terms):
        id = next(self.ids)
        request = self.submitted[id] = Submit(client, id, terms=Terms(**terms), kind=kind)
        if self.resources and id % 3 and kind is not None:
            request.uses = [self.resources[id % len(self.resources)]]
        if items is not None:
            request.items = Items(items, [range(items)], False, {}, 100)
        self.after[id], self.settings_at[id] = list(self.setups), self.settings
        self.times[id] = self.now
        self.units.update(units(id, items and range(items)))
        return request

    # What clients do.

    @precondition(lambda self: not self.closing)
    @rule(count=st.sampled_from([1, 6]), priority=st.sampled_from([0, 0, 0, 1, -1]))
    def submit(self, count, priority):
        self.tell(*(self.record(priority=priority) for _ in range(count)))

    @precondition(lambda self: not self.closing and self.scheduler.next_idle_worker())
    @rule()
    def submit_to_a_lent_worker(self):
        identity, number = self.scheduler.next_idle_worker()
        process = next(p for p in self.processes if p.identity == identity)
        assert not process.holds()
        process.send(number, request := self.record(), None)
        self.tell(events.Lent(identity, number, request))

    @precondition(lambda self: not self.closing)
    @rule(kind=st.sampled_from(["pin", "timeout", "retry", "map", "session"]), n=pick)
    def submit_special(self, kind, n):
        if kind == "session" and (n % 2 or not self.sessions):
            self.sessions.update([self.ask(requests.OpenSession)])
        session, index = list(self.sessions.items() or [(0, 0)])[n % (len(self.sessions) or 1)]
        terms = {
            "pin": {"pin": n % self.size},
            "timeout": {"timeout": 1.0},
            "retry": {"retry": RetryPolicy(1, frozenset(["builtins.Exception"]), n % 2)},
            "map": {"items": 1 + n, "kind": messages.CHUNK},
            "session": {"session": session, "pin": index},
        }
        self.tell(self.record(**terms[kind]))

    @precondition(lambda self: not self.closing)
    @rule(what=st.sampled_from(["affinity", "affinity", "map", "key", "key", "close"]), n=pick)
    def use_a_key(self, what, n):
        key = SessionKey(f"key {n % 3}", ttl=1 + n % 2 * 10)
        if what == "close":
            self.tell(requests.CloseKey(CLIENT, key.name))
        elif what == "map":
            self.tell(self.record(1 + n, messages.CHUNK, affinity=b"map"))
        else:
            terms = {"key": key} if what == "key" else {"affinity": key.name.encode()}
            earlier = [r.terms for r in self.submitted.values() if r.terms.key]
            pins = [each.pin for each in earlier if each.key.name == key.name]
            calls = [self.record(**terms) for _ in range(1 + n % 4)]
            if what == "key" and pins and (pins[-1] or 0) >= self.size:
                self.told.add(calls[0].id)  # a resize has taken its worker, so this opens a session
            self.tell(*calls)

    @precondition(lambda self: not self.closing)
    @rule(
        what=st.sampled_from(["setup", "setup", "restart", "resize", "configure", "ready", "end"]),
        size=st.integers(1, 3),
    )
    def control(self, what, size):
        if what == "setup":
            request = self.record(kind=messages.SETUP)
            self.setups.append(request.id)
            self.tell(requests.SetUp(CLIENT, request))
        elif what == "configure":
            self.settings += 1
            self.tell(requests.Configure(CLIENT, self.settings))
        elif what == "ready":
            self.tell(requests.AwaitReady(CLIENT, self.record(kind=None).id))
        elif what == "end" and self.sessions:
            self.tell(requests.CloseSession(CLIENT, self.sessions.popitem()[0]))
        elif what == "restart":
            self.tell(requests.Restart(CLIENT))
        elif what == "resize":
            self.size = size
            self.tell(requests.Resize(CLIENT, size))

    @precondition(lambda self: not self.closing)
    @rule(n=pick, what=st.sampled_from(["add", "add", "swap", "release"]))
    def change_resources(self, n, what):
        key = self.resources[n % len(self.resources)] if self.resources else None
        if what == "release" and key:
            if all(key not in self.submitted[id].uses for id, _ in self.unended()):
                self.resources.remove(key)
                self.tell(requests.Release(CLIENT, key))
            return
        request = self.record(kind=messages.BUILD)
        if what == "swap" and key:
            request.call, request.uses = (key, request.id, None), [key]  # so that it is kept
            self.tell(requests.Swap(CLIENT, request, key))
        else:
            self.resources.append(key := f"resource {request.id}")
            request.call = key, request.id, None
            self.tell(requests.SetUp(CLIENT, request, key))

    @precondition(lambda self: not self.closing)
    @rule(n=pick, what=st.sampled_from(["calls", "calls", "map", "setup"]))
    def a_guest_submits(self, n, what):
        if not self.guests or not n % 4:
            self.guests.append(1000 + next(self.ids))
            self.tell(requests.Join(self.guests[-1], 0))
        guest = self.guests[n % len(self.guests)]
        if what == "setup":
            self.setups.append((request := self.record(None, messages.SETUP, guest)).id)
            self.tell(requests.SetUp(guest, request))
        elif what == "map":
            self.tell(self.record(1 + n, messages.CHUNK, guest))
        else:
            self.tell(*(self.record(client=guest, priority=n % 2) for _ in range(4)))

    @precondition(lambda self: self.guests)
    @rule(n=pick, kind=st.sampled_from([requests.Close, requests.Leave]))
    def a_guest_goes(self, n, kind):
        self.leaving.add(guest := self.guests.pop(n % len(self.guests)))
        others = {unit for unit in self.unended() if self.submitted[unit[0]].client != guest}
        self.tell(kind(guest))
        assert others <= self.unended()
        for request in (
            self.unfinished_calls() if kind is requests.Leave and not self.distant else ()
        ):
            assert request.client != guest or self.starts[request.id, None]

    def unfinished_calls(self):
        calls = (r for r in self.submitted.values() if r.kind == messages.CALL)
        return [request for request in calls if (request.id, None) not in self.ends]

    @precondition(lambda self: self.unfinished_calls())
    @rule(n=pick, how=st.sampled_from(["cancel", "interrupt", "ask"]))
    def withdraw_or_ask(self, n, how):
        calls = self.unfinished_calls()
        id = calls[n % len(calls)].id
        started, tokens = self.starts[id, None], [list(p.tokens) for p in self.processes]
        if self.distant:
            self.withdraw_from_afar(id, how)
        elif how == "ask":
            self.ask(requests.GetTask, id, True)
            assert (id in self.said_started) == bool(started)
            assert tokens == [list(p.tokens) for p in self.processes]  # asking moves no work
        else:
            self.tell(requests.Withdraw(self.submitted[id].client, [id], how == "interrupt"))
            assert (self.ends.get((id, None)) is Cause.CANCELLED) == (not started)

    def withdraw_from_afar(self, id, how):
        """A future follows its request with a question, whose answer must come at once and hold."""
        if how != "ask":
            self.tell(requests.Withdraw(self.submitted[id].client, [id], how == "interrupt"))
        if self.ask(requests.GetTask, id, how == "ask")[1]:
            self.said_stopping.add(id)
        if how != "ask" and (id, None) not in self.ends:
            assert id in (self.said_started if how == "cancel" else self.said_stopping)

    @precondition(lambda self: len(self.submitted) > 25)
    @rule(gently=st.booleans())
    def terminate(self, gently):
        self.closing = True
        self.tell(requests.Terminate(CLIENT, gently))

    # What workers do. One that no rule picks is slow.

    @precondition(lambda self: self.processes)
    @rule(n=pick, steps=st.integers(1, 8), fail=st.sampled_from([False] * 5 + [True]))
    def work(self, n, steps, fail):
        process = self.processes[n % len(self.processes)]
        for _ in range(steps):
            if process in self.processes:
                self.step(process, fail)

    @rule(rounds=st.integers(1, 6))
    def everyone_works(self, rounds):
        for _ in range(rounds):
            for process in list(self.processes):
                self.step(process, False)
                self.hear(process)

    def step(self, process, fail):
        if not fail:  # or the link is slow too
            process.receive_recall()
        if process.doomed:
            self.lose(process)
        elif not process.joined:
            process.joined = True
            self.tell(Joined(process.identity, 1000 + process.identity))
        elif process.running:
            (number, request, items), process.running = process.running, None
            done = 0 if items is None else (len(items) + 1) // 2
            self.starts.subtract(units(request.id, items[done:]) if items else ())  # handed back
            failure = ("builtins.Exception",) if fail or number in process.interrupted else None
            if request.kind == messages.SETUP:
                process.applied.append(request.id)
            elif request.kind == messages.BUILD:
                process.tried.add(request.call[0])
            elif request.kind == messages.CONFIGURE:
                process.settings[request.client] = request.call[0]
            elif request.kind == messages.FORGET and request.call[0] == "client":
                del process.settings[request.client]
            outcome = failure and {"summary": "Exception"}
            process.replies.append(
                Reply(process.identity, process.index, number, 1e-6, failure, done, outcome)
            )
        elif process.tokens:
            self.begin(process, process.take())

    def begin(self, process, message):
        number, request, items = message
        if request is None:
            self.lose(process)
            return
        process.running = message
        if request.kind in (messages.CALL, messages.CHUNK, messages.SETUP):
            assert request.client in process.settings
        if request.kind in (messages.CALL, messages.CHUNK):
            self.check_start(process, request, items)
        if request.terms.timeout:
            self.tell(events.Began(process.identity, number))

    def check_order(self, request):
        """A session's tasks start in the order of their submission."""
        for other in self.unfinished_calls() if request.terms.session else ():
            if other.terms.session == request.terms.session and other.id < request.id:
                assert self.starts[other.id, None] or other.id in self.said_stopping

    def check_start(self, process, request, items):
        terms, id = request.terms, request.id
        assert terms.pin in (None, process.index)
        assert process.tried.issuperset(set(request.uses) & set(self.resources))
        assert not terms.session or self.homes.setdefault(terms.session, process) is process
        # Control tasks: it sees just the set-ups before it that have not failed, in their order.
        wanted = [setup for setup in self.after[id] if not self.ends.get((setup, None))]
        assert [s for s in process.applied if not self.ends.get((s, None))] == wanted
        assert process.settings[CLIENT] >= self.settings_at[id]
        self.check_order(request)
        for unit in units(id, items):
            assert unit not in self.ends
            self.starts[unit] += 1
            assert self.starts[unit] <= (2 if terms.retry else 1)
        # Priority: nothing more urgent, that this worker could run, still waits in the backlog.
        sent = {r.id for p in self.processes for r in p.withheld() if r is not None}
        for other in self.unfinished_calls() if self.was_sent_ahead(process, id) else ():
            waits = not self.starts[other.id, None] and other.id not in sent
            if (
                waits
                and other.terms.pin is other.home is None
                and not other.uses
                and self.after[other.id] == self.after[id]
            ):
                assert other.terms.priority <= terms.priority or process.index >= self.size

    def was_sent_ahead(self, process, id):
        """Whether this task was sent ahead, and so could still have been taken back."""
        if self.submitted[id].terms.pin is not None or process.owes_an_answer():
            return False
        return any(each.number < process.running[0] for each in process.replies)

    def hear(self, process):
        if process.replies:
            replies, process.replies, process.last_heard = process.replies, deque(), self.now
            self.tell(*replies)

    @precondition(lambda self: self.processes)
    @rule(n=pick)
    def replies_arrive(self, n):
        self.hear(self.processes[n % len(self.processes)])

    def lose(self, process):
        process.receive_recall()
        self.processes.remove(process)
        replies, process.replies = process.replies, deque()
        self.tell(*replies, WorkerExit(process.identity, process.index, 0, 1, process.drain()))

    @precondition(lambda self: self.processes)
    @rule(n=pick)
    def crash(self, n):
        self.lose(self.processes[n % len(self.processes)])

    @precondition(lambda self: self.processes and self.distant)
    @rule(n=pick)
    def lose_a_machine(self, n):
        self.processes.remove(process := self.processes[n % len(self.processes)])
        self.cut_off.update(request.id for request in process.withheld() if request)
        if process.replies:  # which may have handed items back
            self.cut_off.update(id for id, request in self.submitted.items() if request.items)
        self.tell(WorkerExit(process.identity, process.index, 0, None, process.granted))

    @precondition(lambda self: self.processes)
    @rule(n=pick)
    def sigterm(self, n):
        chosen = self.processes if n % 2 else [self.processes[n % len(self.processes)]]
        self.tell(*(Leaving(process.identity) for process in chosen if process.joined))

    @rule(seconds=st.sampled_from([0.03, 1.5]))
    def time_passes(self, seconds):
        self.now += seconds
        self.tell()
        for process in self.processes:
            patience = 10 if self.distant else 0.03  # more than four of the slowest round trips
            if process.running and self.now - process.last_heard >= patience:
                # Nothing waits behind a slow task, and one that will not stop costs its worker.
                assert process.doomed or process.is_recalled or not any(process.unstarted())
                asked = process.interrupted.get(process.running[0], self.now)
                assert process.doomed or process.dismissed or self.now - asked < GRACE + 1e-9

    @invariant()
    def no_task_is_lost_or_kept_from_an_idle_worker(self):
        _, status = self.ask(requests.GetStatus)
        calls = len(self.unfinished_calls())
        if not any(r.items for r in self.submitted.values()):
            assert status.pending + status.running == calls
        if taker := self.scheduler.next_idle_worker():
            assert not next(p for p in self.processes if p.identity == taker[0]).holds()
            sent = {r.id: p for p in self.processes for r in p.withheld() if r is not None}
            for request in self.unfinished_calls():
                current = self.after[request.id] == self.setups
                # One with an affinity may wait a little for a busy worker.
                current &= request.home is None or self.now > self.times[request.id] + 0.1
                # One that a lost machine held may be waiting for its retry.
                current &= not (request.terms.retry and request.id in self.cut_off)
                if current and request.terms.pin is None and not self.starts[request.id, None]:
                    holder = sent[request.id]
                    assert self.distant or (holder.unstarted()[0] is request and not holder.running)

    def teardown(self):
        """Whatever has happened, every task ends and every worker leaves."""
        if not hasattr(self, "scheduler"):
            return
        self.closing = True
        self.tell(*map(requests.Close, [CLIENT, *self.guests]))
        for _ in range(30_000):
            if self.scheduler.is_over:
                break
            self.everyone_works(1)
            self.time_passes(0.1)
        assert self.scheduler.is_over and not self.processes
        assert self.ends.keys() == self.units


class DistantPool(Pool):
    distant = True

    @precondition(lambda self: not self.closing)
    @rule(count=st.sampled_from([4, 12]), steps=st.integers(0, 3))
    def fill_the_links(self, count, steps):
        self.submit(count, 0)
        for _ in range(20):
            if not any(len(process.tokens) > 1 for process in self.processes):
                self.everyone_works(1)
        for process in list(self.processes):
            for _ in range(steps if process.tokens else 0):
                if process in self.processes:
                    self.step(process, False)

    @precondition(lambda self: not self.closing and self.sessions)
    @rule(n=pick)
    def submit_many_to_a_session(self, n):
        session, index = list(self.sessions.items())[n % len(self.sessions)]
        self.tell(*(self.record(session=session, pin=index) for _ in range(6)))


def warm(size):
    """A distant pool whose workers have each measured a task as short."""
    pool = DistantPool()
    pool.start(size=size, window=8, idle=None, most=None)
    pool.tell(*(pool.record(pin=index) for index in range(size)))
    pool.everyone_works(12)
    assert not pool.unended()
    return pool


def test_only_functions_that_were_measured_as_short_cross_a_link_ahead():
    pool = warm(1)
    calls = [pool.record() for _ in range(6)]
    calls[3].name = "unknown"
    pool.tell(*calls)
    assert pool.processes[0].unstarted() == calls[:3]
    pool.everyone_works(6)
    assert pool.processes[0].unstarted() == calls[3:4]
    pool.teardown()


def test_an_interrupt_waits_for_the_answer_to_a_recall():
    pool = warm(1)
    (process,), calls = pool.processes, [pool.record() for _ in range(3)]
    pool.tell(*calls)
    for _ in range(3):
        pool.step(process, False)
    pool.tell(requests.Withdraw(CLIENT, [calls[2].id], True))
    pool.hear(process)
    pool.step(process, True)
    pool.tell(process.replies.popleft())
    assert (process.unstarted(), process.interrupted) == (calls[2:], {})
    pool.step(process, True)
    process.receive_recall()
    pool.hear(process)
    assert list(process.interrupted) == [process.running[0]]
    pool.teardown()


def test_nothing_is_sent_behind_a_recall():
    pool = warm(1)
    (process,) = pool.processes
    pool.submit(3, 0)
    pool.step(process, False)
    pool.submit(6, 1)
    last_sent = process.granted
    pool.step(process, True)
    pool.hear(process)  # a short task's reply, after which there would be room for more
    assert process.is_recalled and process.granted == last_sent
    pool.teardown()


def test_a_worker_does_not_pass_a_setup_while_earlier_tasks_are_coming_back():
    pool = warm(2)
    slow, other = pool.processes
    pool.submit(6, 0)
    pool.step(slow, False)
    pool.time_passes(0.03)
    assert slow.is_recalled
    pool.control("setup", 0)
    for _ in range(2):
        for _ in range(20):
            pool.step(other, False)
            pool.hear(other)
        slow.receive_recall()
        pool.hear(slow)
    assert pool.unended() == {(slow.running[1].id, None), (pool.setups[-1], None)}
    pool.teardown()


def test_a_stalled_link_keeps_no_other_worker_from_its_tasks_or_from_a_setup():
    pool = warm(2)
    pool.submit(6, 0)
    stalled, other = pool.processes
    pool.control("setup", 0)
    pool.submit(6, 0)
    for _ in range(40):
        pool.step(other, False)
        pool.hear(other)
        pool.time_passes(0.03)
    held = {(request.id, None) for request in stalled.unstarted()}
    assert stalled.is_recalled and 1 < len(held) < 6
    assert {unit for unit in pool.unended() if unit[0] not in pool.setups} == held
    pool.teardown()


def ready(size):
    pool = Pool()
    pool.start(size=size, window=1, idle=None, most=None)
    pool.everyone_works(12)
    return pool


def test_the_record_of_affinities_is_bounded(monkeypatch):
    monkeypatch.setattr(affinity, "MOST_KEYS", 3)
    pool = ready(2)
    calls = [pool.record(affinity=key) for key in (b"a", b"b", b"c", b"a", b"d", b"a", b"b")]
    pool.tell(*calls)
    assert [call.home for call in calls] == [0, 1, 0, 0, 1, 0, 0]  # "b" is new again
    pool.teardown()


def work_alone(pool, process, rounds):
    for _ in range(rounds):
        pool.step(process, False)
        pool.hear(process)


@pytest.mark.parametrize("with_setup", [False, True])
def test_keys_with_no_state_do_not_wait_for_workers_that_may_never_come(with_setup):
    pool = Pool()
    pool.start(size=3, window=1, idle=None, most=None, prompt=False)
    pool.tell(*(pool.record(key=SessionKey(name, 900.0)) for name in "abcabc"))
    if with_setup:
        pool.control("setup", 0)
    work_alone(pool, pool.processes[1], 30)
    assert not pool.unended() and set(pool.ends.values()) == {None}
    pool.teardown()


@pytest.mark.parametrize("is_lost_first", [False, True])
def test_a_task_whose_affinity_leads_to_a_lost_machine_takes_its_turn(is_lost_first):
    pool = Pool()
    pool.start(size=2, window=1, idle=None, most=None, prompt=False)
    pool.everyone_works(12)
    pool.tell(pool.record(affinity=b"key"))
    pool.everyone_works(2)
    home, other = pool.processes
    pool.submit(20, 0)
    if is_lost_first:
        pool.lose(home)
    pool.tell(urgent := pool.record(affinity=b"key", priority=1))
    if not is_lost_first:
        pool.lose(home)
    work_alone(pool, other, 4)
    assert pool.ends[urgent.id, None] is None and len(pool.unended()) == 19
    pool.teardown()


def test_keys_that_expire_together_cost_one_order_and_leave_nothing():
    pool = ready(1)
    for n in range(100):
        pool.tell(pool.record(key=SessionKey(str(n), 5.0)))
        pool.everyone_works(2)
    pool.time_passes(6)
    (forget,) = pool.processes[0].unstarted()
    assert len(set(forget.call[1])) == 100
    tasks, (worker,) = pool.scheduler._tasks, pool.scheduler._roster.ready
    assert not (tasks.sessions or tasks.sessions_by_key or worker.keyed)
    pool.teardown()


def test_tasks_with_no_worker_are_logged_at_growing_intervals():
    scheduler = Scheduler(Policy(1, prompt=False))

    def logged(seconds, *happened):
        scheduler.handle(happened, seconds.start)
        return [s for s in seconds if notices.Logged in map(type, scheduler.handle((), s))]

    assert logged(range(100), requests.Join(CLIENT, 0)) == []
    assert logged(range(100, 200), Submit(CLIENT, 1)) == [105, 110, 120, 140, 180]
    assert logged(range(200, 300), Joined(1, 1000)) == []
    assert logged(range(300, 310), WorkerExit(1, 0, 1000, 1, 0)) == [305]
    assert logged(range(310, 400), requests.Withdraw(CLIENT, [1], False)) == []


def test_clients_of_one_priority_take_turns():
    pool = Pool()
    pool.start(size=1, window=1, idle=None, most=None)
    pool.tell(requests.Join(2, 0), requests.Join(3, 0))
    pool.tell(*(pool.record(client=client) for client in (1, 1, 1, 1, 2, 2, 3)))
    pool.tell(pool.record(client=2, priority=1))
    pool.guests = [2, 3]
    pool.teardown()
    assert [pool.submitted[id].client for id, _ in pool.ends] == [2, 1, 3, 2, 1, 2, 1, 1]


def units(id, items):
    return [(id, item) for item in ([None] if items is None else items)]


TestPool, TestDistantPool = Pool.TestCase, DistantPool.TestCase
TestPool.settings = TestDistantPool.settings = settings(
    max_examples=150,
    stateful_step_count=60,
    deadline=None,
    derandomize=True,
    database=None,
    phases=[Phase.generate],  # shrinking such long runs takes minutes
    report_multiple_bugs=False,
)
