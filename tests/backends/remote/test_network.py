"""Two hosts, each a network namespace, with a firewall between them."""

import os
import socket

import pytest
from remote.rig import CALLQ, LIVENESS, PATIENCE, joined_hosts, outcome
from remote.servers import start_sshd
from support import is_gone, wait_until

import callq
from callq_backends.launchers import SSH
from callq_backends.zmq import ZmqBackend

pytestmark = pytest.mark.slow


@pytest.fixture
def hosts(resources):
    """The test itself runs on the first."""
    near, far = joined_hosts(resources)
    resources.enter_context(near.entered())
    return near, far


def test_a_partition_costs_the_running_task_and_ends_the_worker(hosts, queue_on, worker, key, gate):
    near, far = hosts
    address = f"tcp://{near.address}:5555"
    q = queue_on(ZmqBackend("tcp://*:5555", key_file=key, liveness=LIVENESS), 2)
    cut_off = worker(address=address, callq=[*far.prefix, *CALLQ])
    assert q.submit(socket.gethostname).result(PATIENCE) == "far"
    held, pid = q.submit(gate.hold), q.status().workers[0].pid
    gate.wait_for()
    worker(address=address)
    bystander = q.submit(gate.hold, "near")
    gate.wait_for("near")
    near.drop()
    far.drop()
    assert f"far was silent for {LIVENESS} s" in str(held.exception(PATIENCE))
    assert (outcome(cut_off)[0], is_gone(pid)) == (1, True)
    near.heal()
    far.heal()
    gate.open()
    worker(address=address, callq=[*far.prefix, *CALLQ])
    assert q.options(worker=0).submit(socket.gethostname).result(PATIENCE) == "far"
    assert (bystander.result(), q.status().crashes) == ("near", 1)


def test_ssh_needs_no_open_port_and_outlasts_a_partition(
    hosts, queue_on, resources, tmp_path, gate
):
    def work():
        if callq.current().attempt == 1:
            gate.hold()
        return socket.gethostname(), callq.current().attempt

    near, far = hosts
    near.drop("tcp flags == syn")
    options = start_sshd(resources, tmp_path, far.address, far.prefix)
    q = queue_on(ZmqBackend(launcher=SSH("one", options=options), liveness=LIVENESS))
    supervisor = q.submit(os.getppid).result(PATIENCE)
    future = q.options(retries=1).submit(work)
    gate.wait_for()
    far.drop()
    wait_until(lambda: q.status().crashes and is_gone(supervisor))
    far.heal()
    assert future.result(PATIENCE) == ("far", 2)


def test_what_workers_are_told_to_dial(hosts, queue_on, worker, key):
    def address(listen, **options):
        queue_on(backend := ZmqBackend(listen, key_file=key, **options))
        return backend.address

    assert address("tcp://*:1") == "tcp://near:1"
    assert address("tcp://wire:2") == f"tcp://{hosts[0].address}:2"
    assert address("tcp://0.0.0.0:3", advertise="tcp://login:*") == "tcp://login:3"
    assert address("tcp://*:4", advertise="tcp://gateway:44") == "tcp://gateway:44"
    q = queue_on(ZmqBackend("tcp://[::1]:5", key_file=key))
    worker(address="tcp://[::1]:5")
    assert q.submit(abs, -1).result(PATIENCE) == 1
