"""The scheduler's state: the parts that only keep records. Each part that decides gets them all."""

from typing import NamedTuple

from callq.scheduler.events import Action
from callq.scheduler.model import Policy
from callq.scheduler.roster import Roster
from callq.scheduler.stages import Stages
from callq.scheduler.tasks import Tasks
from callq.scheduler.timers import Timers


class State(NamedTuple):
    policy: Policy
    timers: Timers
    stages: Stages
    tasks: Tasks
    roster: Roster
    actions: list[Action]  # decided, and not yet returned


def new_state(policy: Policy) -> State:
    timers, stages, actions = Timers(), Stages(), list[Action]()
    tasks = Tasks(policy, stages, timers, actions)
    return State(policy, timers, stages, tasks, Roster(policy, timers, actions), actions)
