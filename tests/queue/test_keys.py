"""Keys belong to a pool, and so span the clients of a named one."""

import tempfile
from concurrent.futures import wait

import pytest

from callq.testing.contract.keys import count, homes, where


@pytest.fixture
def join(make, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: make(2, name="keys")


def test_affinity_and_sessions_by_key_outlast_their_first_client(join):
    first, second = join(), join()
    first.ready().result()
    assert homes(first, 4) == [0, 1, 0, 1]
    assert [q.session("chat").submit(count).result() for q in (first, second)] == [1, 2]
    first.shutdown()
    wait(second.broadcast(where))  # so that no worker is still busy forgetting the first
    assert [second.options(affinity=key).submit(where).result() for key in (3, 0, 2, 1)] == [
        1,
        0,
        0,
        1,
    ]
    assert second.session("chat").submit(count).result() == 3
    join().session("chat").close()
    assert second.session("chat").submit(count).result() == 1
