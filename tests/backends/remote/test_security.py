"""Only holders of the key are heard, and only if they run the same versions."""

import os
import pickle
import socket
import stat
import sys
from contextlib import closing
from pathlib import Path

import pytest
import zmq
from remote.rig import PATIENCE, Proxy, outcome
from support import wait_until

import callq
from callq.cli import main
from callq.wire.messages import PROTOCOL
from callq.wire.versions import versions
from callq_backends.launchers import Manual
from callq_backends.remote import notes
from callq_backends.zeromq import tcp_sockets
from callq_backends.zeromq.keys import Key
from callq_backends.zmq import ZmqBackend


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def dealer(resources):
    context = resources.enter_context(zmq.Context())

    def make(server_key=None, pair=None):
        line = resources.enter_context(context.socket(zmq.DEALER))
        line.linger, line.rcvtimeo = 0, PATIENCE * 1000
        if server_key is not None:
            line.curve_serverkey, (line.curve_publickey, line.curve_secretkey) = server_key, pair
        return line

    return make


def test_keygen_writes_a_private_key_and_never_replaces_one(key, tmp_path, capsys):
    before, umask = key.read_text(), os.umask(0)
    try:
        assert main(["keygen", str(tmp_path / "other")]) == 0
    finally:
        os.umask(umask)
    assert stat.S_IMODE((tmp_path / "other").stat().st_mode) == 0o600
    assert main(["keygen", str(key)]) == 1
    assert key.read_text() == before != (tmp_path / "other").read_text()
    assert capsys.readouterr() == ("", f"callq: cannot write a new key to {key}: File exists\n")


@pytest.mark.parametrize("saved", ["{}", "{}\r\n", "\ufeff{}\n\n", "  {} \n"])
def test_key_files_as_editors_save_them(key, saved):
    original = Key.load(key)
    key.write_bytes(saved.format(original.text.upper()).encode())
    assert Key.load(key).pair("queue") == original.pair("queue") != original.pair("worker")


def test_what_is_no_key_is_refused_unseen(key):
    key.write_text("hunter2")
    for path in (key, "/dev/zero"):
        with pytest.raises(callq.CallqError, match="does not hold a callq key") as caught:
            ZmqBackend("tcp://127.0.0.1:0", key_file=path)
        assert "hunter2" not in str(caught.value)


def test_a_key_that_anyone_can_read_draws_a_warning(key, caplog):
    key.chmod(0o644)
    Key.load(key)
    assert caplog.messages == [f"anyone can read the key in {key}: chmod 600 it"]


def test_manual_makes_a_one_time_key_in_a_private_file(queue_on, worker, caplog):
    backend = ZmqBackend(launcher=Manual())
    q, file = queue_on(backend), Path(backend.key_file)
    assert f"callq worker {backend.address} --key-file {file}" in caplog.text
    assert file.read_text().strip() not in caplog.text
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
    worker(address=backend.address, key=file)
    assert q.submit(abs, -1).result(PATIENCE) == 1
    q.shutdown()
    assert not file.parent.exists()


def test_strangers_are_not_heard(listen, worker, dealer, address, port, key, tmp_path):
    q, marker = listen(), pickle.dumps(Marker(tmp_path / "loaded"))
    waiting = q.submit(os.getppid)
    hello = notes.pack("hello", {"host": "x", "versions": versions(), "token": None})
    with socket.create_connection(("127.0.0.1", port)) as raw:
        raw.sendall(marker)
    no_key, wrong_key = dealer(), dealer(Key().pair("queue")[0], Key().pair("worker"))
    only_the_public_key = dealer(Key.load(key).pair("queue")[0], zmq.curve_keypair())
    for line in (no_key, wrong_key, only_the_public_key):
        with closing(tcp_sockets.Monitor(line, zmq.EVENT_ALL)) as monitor:
            line.connect(address)
            for data in (tcp_sockets.OPEN, *hello, marker):
                line.send(data)
            seen = set()
            while zmq.EVENT_DISCONNECTED not in seen:
                assert monitor.socket.poll(PATIENCE * 1000)
                seen |= {event for event, _ in monitor.events()}
                assert zmq.EVENT_HANDSHAKE_SUCCEEDED not in seen
    assert zmq.EVENT_HANDSHAKE_FAILED_AUTH in seen
    genuine = worker()
    assert waiting.result(PATIENCE) == genuine.pid
    assert not (tmp_path / "loaded").exists()


def test_nonsense_from_a_holder_of_the_key_costs_only_its_line(
    listen, worker, dealer, address, key
):
    q, secret = listen(), Key.load(key)
    line = dealer(secret.pair("queue")[0], secret.pair("worker"))
    line.connect(address)
    for data in (tcp_sockets.OPEN, *notes.pack("hello", "not a mapping")):
        line.send(data)
    assert line.recv() == tcp_sockets.HANG_UP
    worker()
    assert q.submit(abs, -1).result(PATIENCE) == 1


def test_a_wrong_key_is_explained_at_the_worker(listen, worker, tmp_path):
    q = listen()
    main(["keygen", str(tmp_path / "wrong")])
    code, stderr = outcome(worker(key=tmp_path / "wrong"))
    assert (code, q.status().workers) == (1, [])
    assert "wrong key" in stderr
    assert "Traceback" not in stderr


def test_a_worker_obeys_no_queue_that_lacks_the_key(worker, resources, address):
    context = resources.enter_context(zmq.Context())
    impostor = resources.enter_context(context.socket(zmq.ROUTER))
    impostor.linger, impostor.curve_server = 0, True
    impostor.curve_secretkey = zmq.curve_keypair()[1]
    impostor.bind(address)
    assert outcome(worker())[0] == 1
    assert not impostor.poll(0)


def test_nothing_crosses_in_clear(listen, worker, port, key, resources):
    proxy = resources.enter_context(closing(Proxy(port)))
    q = listen(env={"TOKEN": "classified"})
    worker(address=proxy.address)
    assert q.submit(str.upper, "classified").result(PATIENCE) == "CLASSIFIED"
    assert b"CURVE" in proxy.carried
    for secret in (b"classified", b"callq protocol", key.read_bytes().strip()):
        assert secret not in proxy.carried.lower()


@pytest.mark.parametrize(
    ("pretence", "ours", "theirs"),
    [
        (
            "wire.sys = SimpleNamespace(version_info=(3, 99), implementation=sys.implementation)",
            f"Python 3.{sys.version_info.minor}",
            "Python 3.99",
        ),
        ("wire.messages.PROTOCOL = 999", f"callq protocol {PROTOCOL}", "callq protocol 999"),
    ],
)
def test_another_version_is_refused_with_both_named(listen, worker, caplog, pretence, ours, theirs):
    program = (
        "import sys; from types import SimpleNamespace; import callq.wire.versions as wire; "
        f"{pretence}; import callq.__main__"
    )
    q = listen()
    waiting = q.submit(abs, 1)
    code, stderr = outcome(worker(callq=[sys.executable, "-c", program]))
    assert (code, waiting.done(), q.status().workers) == (1, False, [])
    for text in (stderr, wait_until(lambda: caplog.text)):
        assert f"the queue runs {ours}" in text
        assert theirs in text
