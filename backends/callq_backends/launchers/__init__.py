"""Ways to start `callq worker` on other machines. docs/clusters.md describes them."""

from callq_backends.launchers.base import Command, Launcher, Manual, Running
from callq_backends.launchers.process import Process
from callq_backends.launchers.slurm import Slurm
from callq_backends.launchers.ssh import SSH

__all__ = ["SSH", "Command", "Launcher", "Manual", "Process", "Running", "Slurm"]
