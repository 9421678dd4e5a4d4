"""Producers, consumers and the server are killed at random while thousands of jobs flow.

Each process appends what it knows to a journal.
"""

import random
from collections import Counter, defaultdict

import pytest
from jobs.rig import Program, callq_server, redis_server
from support import wait_until

import callq

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

JOBS = 2000
KILLS = 12

JOURNAL = """
journal = os.open({path!r}, os.O_WRONLY | os.O_APPEND)
def note(*words):
    os.write(journal, (" ".join(map(str, words)) + "\\n").encode())
"""

PRODUCER = """
import itertools
for index in itertools.count():
    while queue.count() > 100:
        time.sleep(0.005)
    job = f"{os.getpid()}-{index}"
    note("added", job, queue.add_job(job))
"""

CONSUMER = """
while True:
    job_id, job = queue.take(timeout=None)
    note("took", job, os.getpid())
    try:
        queue.mark_done(job_id, os.getpid())
    except callq.jobs.LeaseLost:
        note("refused", job, os.getpid())
    else:
        note("finished", job, os.getpid())
"""


def read(journal):
    entries = defaultdict(list)
    for line in journal.read_text().split("\n")[:-1]:
        kind, *words = line.split()
        entries[kind].append(words)
    return entries


@pytest.mark.parametrize("kind", ["sqlite", "redis", "http"])
def test_every_acknowledged_job_finishes_once(kind, tmp_path, stack):
    pytest.importorskip({"sqlite": "sqlite3", "redis": "redis", "http": "aiohttp"}[kind])
    start_server = {"redis": redis_server, "http": callq_server}.get(kind)
    server = start_server and stack.enter_context(start_server(tmp_path))
    uri = server.uri if server else str(tmp_path / "jobs.db")
    (journal := tmp_path / "journal").touch()
    queue = stack.enter_context(callq.JobQueue("chaos", uri))
    chance, killed = random.Random(kind), set()

    def start(role):
        source = JOURNAL.format(path=str(journal)) + role
        return stack.enter_context(Program(source, "chaos", uri, lease=0.5, max_attempts=1000))

    roles = [PRODUCER, PRODUCER, CONSUMER, CONSUMER, CONSUMER]
    programs = [start(role) for role in roles]
    victims = [0, 1, 2, 3, 4, 2, 3, 4, 0, 2, "server", "server"]
    chance.shuffle(victims)
    for victim, mark in zip(victims, sorted(chance.sample(range(JOBS), KILLS)), strict=True):
        wait_until(lambda mark=mark: queue.stats().done >= mark, timeout=100)
        if victim != "server":
            assert programs[victim].process.poll() is None
            killed.add(str(programs[victim].process.pid))
            programs[victim].kill()
            programs[victim] = start(roles[victim])
        elif server:
            server.kill()
            server.start()
    wait_until(lambda: queue.stats().done >= JOBS, timeout=100)
    for producer in programs[:2]:
        producer.kill()
    wait_until(lambda: (stats := queue.stats()).waiting + stats.delayed + stats.held == 0)

    entries = read(journal)
    results = {job: queue.future(job_id) for job, job_id in entries["added"]}
    finishers = {job: str(future.result(60)) for job, future in results.items()}
    # The store finished as many jobs as there are distinct ones, so none was lost or doubled.
    assert queue.stats().done == len({job for job, _ in entries["took"]}) >= JOBS
    assert queue.stats().dead == 0
    # One finish was accepted for each job, and the stored result is that holder's.
    assert set(Counter(job for job, _ in entries["finished"]).values()) == {1}
    assert all(finishers.get(job, pid) == pid for job, pid in entries["finished"])
    # Every other holder was killed, or was told that its take had ended.
    refused = {tuple(words) for words in wait_until(lambda: settled(journal, killed))["refused"]}
    for job, pid in entries["took"]:
        assert finishers.get(job, pid) == pid or pid in killed or (job, pid) in refused


def settled(journal, killed):
    """The journal, once each living consumer has noted how its last take ended."""
    entries = read(journal)
    ends = Counter(pid for _, pid in entries["finished"] + entries["refused"])
    takes = Counter(pid for _, pid in entries["took"])
    return entries if (takes - ends).keys() <= killed else None
