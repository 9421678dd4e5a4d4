"""A real sshd and a real one-node Slurm, each configured in a temporary folder."""

import getpass
import os
import subprocess
from pathlib import Path

from remote.rig import Host, is_listening, running
from support import free_port, require, wait_until


def start_sshd(resources, folder, address="127.0.0.1", prefix=()):
    """Returns the options with which ssh knows the server as "one" and as "two"."""
    sshd, port = require("sshd"), free_port()
    for name in ("host", "user"):
        keygen = [require("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / name]
        subprocess.run(keygen, check=True)
    (folder / "known").write_text(f"* {(folder / 'host.pub').read_text()}")
    (folder / "sshd_config").write_text(
        f"ListenAddress {address}:{port}\nHostKey {folder}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {folder}/user.pub\nPasswordAuthentication no\nUseDNS no\n"
        # So that the shell reads none of the start-up files of whoever runs the tests.
        f"SetEnv HOME={folder}\n"
    )
    (folder / "ssh config").write_text(
        f"Host one two\nHostName {address}\nPort {port}\nUser {getpass.getuser()}\n"
        f"IdentityFile {folder}/user\nIdentitiesOnly yes\nUserKnownHostsFile {folder}/known\n"
    )
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # sshd confines its unprivileged half there
    argv = [*prefix, sshd, "-D", "-f", folder / "sshd_config", "-E", folder / "log"]
    resources.enter_context(running(argv))
    wait_until(lambda: is_listening(port, address))
    return ["-F", folder / "ssh config"]


_SLURM_CONF = """\
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=localhost CPUs=8
PartitionName=main Nodes=localhost Default=YES State=UP
"""


class SlurmCluster:
    """It has a network of its own, since its daemons listen on every address."""

    def __init__(self, resources, folder):
        munged, slurmctld, slurmd = map(require, ("munged", "slurmctld", "slurmd"))
        self.host = Host(resources, "localhost")
        self.host.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # or nothing resolves
        self.conf = folder / "slurm.conf"
        self.conf.write_text(_SLURM_CONF.format(folder=folder))
        self._env = {"PATH": os.environ["PATH"], "SLURM_CONF": str(self.conf)}
        log = resources.enter_context((folder / "log").open("w"))

        def start(*argv):
            options = {"env": self._env, "stdout": log, "stderr": log}
            resources.enter_context(running([*self.host.prefix, *argv], **options))

        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start(munged, "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists)
        start(slurmctld, "-D")
        with self.host.entered():
            wait_until(lambda: is_listening(6817))
        start(slurmd, "-D")
        wait_until(lambda: self.ask("sinfo", "--noheader", "--format=%T") == ["idle"], 60)

    def ask(self, *argv):
        answer = subprocess.check_output([*self.host.prefix, *argv], env=self._env, text=True)
        return answer.splitlines()

    def jobs(self, fields="%T"):
        return self.ask("squeue", "--noheader", f"--format={fields}")
