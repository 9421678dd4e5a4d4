"""Push many named tasks, wait, and pop outcomes in which an error is data."""

from callq.controller.controller import Controller
from callq.controller.outcome import Outcome

__all__ = ["Controller", "Outcome"]
