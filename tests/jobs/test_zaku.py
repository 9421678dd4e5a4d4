"""The unmodified zaku client against `callq server`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(params=["http", "http_redis"])
def uri(request):
    return request.getfixturevalue(f"shared_{request.param}").uri


@pytest.fixture
def client(zaku, name, uri, monkeypatch):
    monkeypatch.setattr(zaku.TaskQ, "uri", uri)  # gather's second queue uses the default.
    return zaku.TaskQ(name=name, uri=uri)


def test_the_life_of_a_job(zaku, client, uri):
    assert zaku.TaskQ(name="never made", uri=uri, no_init=True).count() is None
    assert (client.init_queue()[0], client.take(), len(client)) == (True, None, 0)
    ids = [client.add({"n": 0}), client.add({"n": 1}, key=5), client.add({})]
    assert client.count() == 3
    assert client.take() == (ids[0], {"n": 0})
    assert client.mark_reset(ids[0])
    assert [client.take(), client.take()] == [(ids[0], {"n": 0}), ("5", {"n": 1})]
    assert client.mark_done(ids[0]) and client.mark_done(5) and client.mark_done("unknown")
    with pytest.raises(KeyError), client.pop():
        raise KeyError
    with client.pop() as job:
        assert job == {}
    client.mark_done(client.add({"withdrawn": True}))
    assert client.unstale_tasks(0) and client.count() == 0


def test_jobs_return_on_unstale_only_and_all_at_once(client, connect):
    native = connect(lease=0.1)
    native.add_jobs([{"n": n} for n in range(13)])
    holder = connect()
    held, _ = holder.take()
    taken = [client.take() for _ in range(12)]
    assert native.take(timeout=0.2) is None
    assert client.unstale_tasks(ttl=300) and client.count() == 0
    assert client.unstale_tasks(ttl=0.2) and client.count() == 12
    assert [client.take() for _ in range(12)] == taken
    assert client.unstale_tasks(ttl=None) and client.count() == 12
    client.take()
    assert native.unstale_tasks(0) == 1
    holder.mark_done(held)


def test_a_late_worker_cannot_touch_a_job_that_went_back(client, queue):
    job_id = client.add({"n": 1})
    client.take()
    client.unstale_tasks(0)
    with pytest.raises(Exception, match="was put back"):
        client.mark_done(job_id)
    queue.take()
    for late in (client.mark_done, client.mark_reset):
        with pytest.raises(Exception, match="another consumer holds it"):
            late(job_id)
    with pytest.raises(Exception, match="duplicate key"):
        client.add({"n": 2}, key=job_id)
    queue.mark_done(job_id)


def test_a_job_that_keeps_failing_stops(client, connect):
    job_id = connect(max_attempts=2).add_job({})
    for _ in range(2):
        client.mark_reset(client.take()[0])
    assert client.count() == 0
    assert connect().inspect(job_id).state == "dead"


def test_names_neither_nest_nor_match_patterns(zaku, client, name, uri):
    nested, glob = (zaku.TaskQ(name=name + end, uri=uri) for end in (":b", "*"))
    nested.add({})
    assert client.take() is None
    client.add({}), client.add({}), client.take()
    assert glob.clear_queue() and client.count() == 1
    assert client.clear_queue() and client.unstale_tasks(0)
    assert (client.count(), nested.count()) == (0, 1)
    with pytest.raises(Exception, match="cannot be"):
        client.add({}, key="*")


def test_arrays_and_images_cross_in_both_directions(client, queue):
    image = pytest.importorskip("PIL.Image").new("RGB", (2, 3), "teal")
    value = {"array": np.arange(6, dtype="int16").reshape(2, 3), "image": image, "list": [1, "a"]}
    for add, take in ((client.add, queue.take), (queue.add_job, client.take)):
        add(value)
        _, job = take()
        assert job.keys() == value.keys() and job["list"] == [1, "a"]
        np.testing.assert_array_equal(job["array"], value["array"], strict=True)
        assert job["image"].tobytes() == image.tobytes()


def test_tensors_cross_in_both_directions(client, queue):
    torch = pytest.importorskip("torch", minversion="2")
    client.add({"t": torch.tensor([2**40])})
    assert queue.take()[1]["t"].tolist() == [2**40]
    queue.add_job({"t": torch.tensor([0.5]), "foreign": torch.ones(1, dtype=torch.bfloat16)})
    assert client.take()[1]["t"].tolist() == [0.5]


def test_publish_and_subscribe(client, queue):
    assert client.publish({"n": 0}, topic="news") == 0
    assert client.subscribe_one("news", timeout=0.02) is None
    assert list(client.subscribe_stream("news", timeout=0.02)) == []
    with ThreadPoolExecutor() as threads:
        one = threads.submit(client.subscribe_one, "news", timeout=60)
        wait_until(lambda: queue.publish({"n": 1}, "news"))
        assert one.result() == {"n": 1}
        stream = client.subscribe_stream("live", timeout=600)
        first = threads.submit(next, stream)
        wait_until(lambda: client.publish({"n": 2}, topic="live"))
        assert first.result() == {"n": 2}
    native = queue.subscribe("live")
    assert client.publish({"n": 3}, topic="live") == 2
    assert next(stream) == native.get(30) == {"n": 3}
    stream.close()
    wait_until(lambda: client.publish({}, topic="live") == 1)


def test_rpc(client):
    with ThreadPoolExecutor() as threads:
        call = threads.submit(client.rpc, 2, 3, scale=10, _timeout=60)
        _, job = wait_until(client.take)
        client.publish({"sum": sum(job["_args"]) * job["scale"]}, topic=job["_request_id"])
        assert call.result() == {"sum": 50}


def test_rpc_stream_keeps_replies_that_come_before_the_caller_listens(client):
    replies = client.rpc_stream(_timeout=0.05)
    with client.pop() as job:
        for n in range(3):
            client.publish({"n": n}, topic=job["_request_id"])
    assert list(replies) == [{"n": 0}, {"n": 1}, {"n": 2}]


def test_gather(zaku, client):
    _, tokens = client.gather([{"n": n} for n in range(3)])
    is_done, _ = client.gather_one({"n": 3}, tokens)
    for _ in range(4):
        assert not is_done(sleep=0)
        with client.pop() as job:
            zaku.TaskQ(name=job["_gather_id"]).add({"_gather_token": job["_gather_token"]})
    assert is_done(blocking=True)
