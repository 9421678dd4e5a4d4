"""Workers in batch jobs.

Each job's worker dials the queue, so Slurm is asked only about jobs that have not connected, to
learn whether they failed. A job's key, log and id are files in a private folder, where a cleaner
finds what to cancel if this program is killed.
"""

import math
import os
import re
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from time import monotonic

from callq import children
from callq.children import ExitCleaner, spawn
from callq.errors import CallqError, describe_exit
from callq.queue import arguments
from callq_backends.launchers.base import Command, Launcher, Running
from callq_backends.remote.files import read_tail, with_stderr, write_private

Option = str | int | float | bool | os.PathLike[str] | None

# A job that ran again by itself would find its launch gone. SIGTERM before the time limit drains.
_DEFAULTS = {"job_name": "callq", "no_requeue": True, "signal": "B:TERM@60", "output": os.devnull}
_UNSUPPORTED = {"array", "clusters", "test_only", "wait", "wrap"}
_UNSUPPORTED_LETTERS = {"a": "array", "M": "clusters", "W": "wait"}
# A cluster's controller serves everyone. It is first asked when a job is this old, and the gap
# between two questions grows with the wait.
_FIRST_POLL_SECONDS, _LEAST_GAP_SECONDS, _MOST_GAP_SECONDS = 3.0, 10.0, 60.0
_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"}
_ENDED |= {"OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
_CLEAN_UP = 'jobs=$(cat "$1"/*.job); [ -z "$jobs" ] || scancel $jobs; rm -rf -- "$1"'


class Slurm(Launcher):
    """Each keyword in `options` is a long option of sbatch: `cpus_per_task=4, exclusive=True`.

    `setup` is shell code that each job runs first. Keys and logs wait in a private folder inside
    `folder`, which the nodes must be able to see.
    """

    listen = "tcp://*:0"

    def __init__(
        self,
        *,
        workers_per_job: int = 1,
        python: str | os.PathLike[str] | None = None,
        setup: str = "",
        folder: str | os.PathLike[str] = ".",
        **options: Option,
    ) -> None:
        self._workers_per_job = arguments.integer("workers_per_job", workers_per_job, 1)
        self._python = os.path.expanduser(children.python() if python is None else python)
        if not isinstance(setup, str):
            raise TypeError(f"setup must be shell code in one string, not {setup!r}")
        self._setup = setup.replace("\r\n", "\n")
        for name in _directives(self._setup):
            _refuse_unsupported(name)
        self._flags = list(_flags(_DEFAULTS | options))
        self._spool = _Spool(os.path.abspath(os.path.expanduser(folder)))

    def place(self, worker: int) -> int:
        return worker // self._workers_per_job

    def start(self, command: Command) -> Running:
        _refuse_other_clusters()
        job = _Job(self._spool, command.token)
        try:
            write_private(job.key_file, command.key)
            job.submit(self._flags, self._script(command, job.key_file))
        except BaseException:
            job.stop()
            raise
        return job

    def _script(self, command: Command, key_file: Path) -> str:
        """Slurm may keep a script in its database, so the key is not in it."""
        key = shlex.quote(str(key_file))
        lines = [
            "#!/usr/bin/env bash",
            self._setup,
            'export LOKY_MAX_CPU_COUNT="$SLURM_CPUS_ON_NODE"',  # not every cluster pins its jobs
            f"exec < {key} || exit",
            f"rm -- {key}",
            f"exec {shlex.join(command.argv(self._python))}",
        ]
        return "\n".join(lines) + "\n"


class _Spool:
    """The folder and the cleaner that a launcher's jobs share, for as long as there are any."""

    def __init__(self, parent: str) -> None:
        self._parent, self._users = parent, 0
        self._lock = threading.Lock()  # several queues may use one launcher

    def __reduce__(self) -> tuple[type["_Spool"], tuple[str]]:
        """For a named pool's process, which makes a folder of its own."""
        return _Spool, (self._parent,)

    def acquire(self) -> Path:
        with self._lock:
            if not self._users:
                self._folder = tempfile.mkdtemp(prefix=".callq-", dir=self._parent)
                self._cleaner = ExitCleaner(_CLEAN_UP, self._folder, env=_environment())
            self._users += 1
            return Path(self._folder)

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._cleaner.finish()


class _Poller:
    """One squeue for all of this program's jobs, however many queues and launchers it has."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._asked_at = -math.inf
        self._answer: tuple[float, dict[str, str]] = -math.inf, {}  # when, and each job's state

    def state(self, job: str, submitted_at: float) -> str | None:
        """None once Slurm has forgotten the job. If squeue fails, its last answer stands."""
        now = monotonic()
        if self._take_turn(now, now - submitted_at):
            answer = _run("squeue", "--me", "--all", "--states=all", "--noheader", "--format=%i %T")
            if answer.returncode == 0:
                rows = (row.partition(" ") for row in answer.stdout.splitlines())
                self._answer = now, {each: state for each, _, state in rows}
        known_at, states = self._answer
        return states.get(job) if known_at > submitted_at else "PENDING"

    def _take_turn(self, now: float, age: float) -> bool:
        gap = min(max(age / 4, _LEAST_GAP_SECONDS), _MOST_GAP_SECONDS)
        with self._lock:
            if is_due := age > _FIRST_POLL_SECONDS and now - self._asked_at > gap:
                self._asked_at = now
        return is_due


_poller = _Poller()


class _Job:
    _id = ""

    def __init__(self, spool: _Spool, name: str) -> None:
        self._spool, stem = spool, spool.acquire() / name
        self.key_file, self._log = stem.with_suffix(".key"), stem.with_suffix(".log")
        self._record = stem.with_suffix(".job")  # tells the cleaner what to cancel

    def submit(self, flags: list[str], script: str) -> None:
        argv = ["sbatch", "--parsable", f"--error={_literal(self._log)}", *flags]
        with self._record.open("wb") as record:
            pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
            answer = spawn(argv, stdout=record, env=_environment(), **pipes)
            errors = answer.communicate(os.fsencode(script))[1]
        if answer.returncode != 0:
            stderr = errors.decode(errors="replace").strip()
            raise CallqError(with_stderr(f"sbatch {describe_exit(answer.returncode)}", stderr))
        self._id = self._record.read_text().split()[-1].partition(";")[0]
        self._record.write_text(f"{self._id}\n")
        self._submitted_at = monotonic()

    def ended(self) -> str | None:
        state = _poller.state(self._id, self._submitted_at)
        if state is not None and state not in _ENDED:
            return None
        ending = f"Slurm job {self._id} ended" + (f" as {state}" if state else "")
        with suppress(FileNotFoundError), self._log.open("rb") as log:
            return with_stderr(ending, read_tail(log))
        return f"{ending} and left no log. If it ran, can the nodes see {self._log.parent.parent}?"

    def stop(self) -> None:
        try:
            self.key_file.unlink(missing_ok=True)
            if not self._id or _run("scancel", self._id).returncode == 0:
                self._record.unlink(missing_ok=True)  # else the cleaner tries again
            self._log.unlink(missing_ok=True)
        finally:
            self._spool.release()


def _flags(options: Mapping[str, object]) -> Iterator[str]:
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        _refuse_unsupported(name)
        if not isinstance(value, str | int | float | os.PathLike | None):
            raise TypeError(f"the value of {flag} must be text, a number or True, not {value!r}")
        if value is True:
            yield flag
        elif value is not None and value is not False:
            yield f"{flag}={value}"


def _directives(script: str) -> Iterator[str]:
    """The names of the options in a script's #SBATCH lines."""
    for line in re.findall(r"^#SBATCH(.*)", script, re.MULTILINE):
        for word in shlex.split(line, comments=True):
            if word.startswith("--"):
                yield word[2:].partition("=")[0]
            elif word.startswith("-") and word[1:2] in _UNSUPPORTED_LETTERS:
                yield _UNSUPPORTED_LETTERS[word[1]]


def _refuse_unsupported(name: str) -> None:
    """Refuses abbreviations too, since sbatch accepts the beginning of an option's name."""
    for option in sorted(each.replace("_", "-") for each in _UNSUPPORTED):
        if option.startswith(name.replace("_", "-")):
            raise ValueError(f"callq cannot follow a job that is submitted with --{option}")


def _refuse_other_clusters() -> None:
    """Across clusters, a job's id could name a different job for squeue and scancel."""
    chosen = os.environ.get("SLURM_CLUSTERS", "")  # sbatch, squeue and scancel all obey this
    if os.environ.get("SBATCH_CLUSTERS", chosen) != chosen or "," in chosen or chosen == "all":
        raise CallqError(
            "callq cannot follow a job on one of several clusters: unset SBATCH_CLUSTERS, and "
            "name one cluster at most in SLURM_CLUSTERS"
        )


def _literal(path: Path) -> str:
    """Slurm expands % in a file name, unless the name has a backslash, which it then removes."""
    name = str(path)
    return name.replace("\\", "\\\\") if "\\" in name else name.replace("%", "%%")


def _environment() -> dict[str, str]:
    """The environment, less variables that could hide a job, multiply it or make sbatch wait."""
    unwanted = re.compile("SQUEUE_.*|SCANCEL_.*|SBATCH_ARRAY_INX|SBATCH_WAIT")
    return {name: value for name, value in os.environ.items() if not unwanted.fullmatch(name)}


def _run(*argv: str) -> "subprocess.CompletedProcess[str]":
    process = spawn(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        env=_environment(),
    )
    stdout, stderr = process.communicate()
    return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)
