"""A SQLite store on a real disk of 12 MB, and the room that a store gives back."""

import subprocess
import textwrap

import pytest
from support import require, unavailable

pytestmark = pytest.mark.slow

FILLING = """
import itertools, sqlite3, uuid
from callq.jobs import Stats, StoreFull

def fill(size, at_once=1, **options):
    try:
        for count in itertools.count(step=at_once):
            keys = [uuid.uuid4().hex for _ in range(at_once)]
            queue.add_jobs([bytes(size)] * at_once, keys=keys, **options)
    except StoreFull:
        assert queue.count() == count > 0
        return count

def take_the_rest_of_the_disk():
    with open(os.path.dirname(queue._address.uri) + "/other", "ab", buffering=0) as other:
        while os.fstatvfs(other.fileno()).f_bavail:
            other.write(bytes(1 << 20))

def drain(end=queue.mark_done):
    for count in itertools.count():
        if not queue.take():
            return count
        end()
"""

CHECKING = """
queue.close()
os.remove(queue._address.uri + "-reserve")  # Plain SQLite needs room too.
print(*sqlite3.connect(queue._address.uri).execute("PRAGMA integrity_check"))
"""


@pytest.fixture
def uri(tmp_path):
    (tmp_path / "disk").mkdir()
    return str(tmp_path / "disk/jobs.db")


@pytest.fixture
def on_small_disk(run, uri, tmp_path):
    mount = 'mount -t tmpfs -o size=12m none "$0" && exec "$@"'
    private = [
        require("unshare"),
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        mount,
        tmp_path / "disk",
    ]
    if subprocess.run([*private, "true"]).returncode:
        unavailable("a private disk cannot be mounted")

    def check(source, **options):
        parts = [FILLING, textwrap.dedent(source), CHECKING]
        program = run("".join(parts), launcher=private, **options)
        assert program.hear() == "('ok',)"

    return check


@pytest.mark.parametrize("size", [5000, 2_000_000])
@pytest.mark.parametrize(
    "meanwhile",
    ["", "take_the_rest_of_the_disk()", "queue.close(); take_the_rest_of_the_disk()"],
    ids=["at once", "with no byte left", "reopened with no byte left"],
)
def test_a_full_disk_is_drained_and_then_takes_jobs_again(on_small_disk, size, meanwhile):
    on_small_disk(
        f"""
        added = fill({size})
        {meanwhile}
        assert drain(lambda: queue.mark_done(result="ok")) == added
        assert fill({size}) >= added // 2
        """
    )


def test_a_disk_that_another_program_filled_is_drained(on_small_disk):
    on_small_disk(
        """
        queue.add_jobs(range(300))
        queue.close()
        take_the_rest_of_the_disk()
        assert drain() == 300
        """
    )


def test_small_jobs_fall_due_and_are_cleared_in_their_thousands(on_small_disk):
    on_small_disk(
        """
        added = fill(10, at_once=500, delay=100)
        take_the_rest_of_the_disk()
        time.time = lambda read=time.time: read() + 101
        queue.mark_done(queue.take()[0])
        assert (queue.clear(), queue.stats()) == (added - 1, Stats(done=1))
        """
    )


def test_jobs_can_fail_with_long_errors_and_be_requeued(on_small_disk):
    on_small_disk(
        """
        added = fill(20_000)
        take_the_rest_of_the_disk()
        assert drain(lambda: queue.mark_reset(error="broken\\n" + "at length " * 700)) == added
        assert {job.failures[0].headline for job in queue.jobs("dead")} == {"broken"}
        assert queue.requeue() == drain() == added
        """,
        max_attempts=1,
    )


def test_a_large_result_waits_for_room_and_holds_up_no_other_job(on_small_disk):
    on_small_disk(
        """
        added = fill(50_000)
        first, _ = queue.take()
        try:
            queue.mark_done(first, bytes(3_000_000))
        except StoreFull:
            for _ in range(added - 1):
                queue.mark_done(queue.take()[0])
        queue.mark_done(first, bytes(3_000_000))
        assert queue.future(first).result(20) == bytes(3_000_000)
        """
    )


@pytest.mark.parametrize("way", ["clear", "drain"])
def test_an_emptied_file_gives_its_room_back(queue, tmp_path, way):
    def size():
        return sum(file.stat().st_size for file in (tmp_path / "disk").iterdir())

    ids = queue.add_jobs([bytes(500_000)] * 60)
    assert size() > 30_000_000
    if way == "clear":
        queue.clear()
    else:
        for _ in ids:
            queue.mark_done(queue.take()[0])
    assert size() < 4_000_000
