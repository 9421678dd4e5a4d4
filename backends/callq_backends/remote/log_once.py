"""Warnings for failures that no future may ever show, because other workers carry on."""

import logging
from collections.abc import Hashable


class LogOnce:
    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
        self._unlogged: list[str] = []

    def add(self, text: str, about: Hashable = None) -> None:
        """Keeps one warning for each text and each subject, since whatever failed is retried."""
        keys = {text, about} - {None}
        if self._seen.isdisjoint(keys):
            self._unlogged.append(text)
        self._seen |= keys

    def log(self) -> None:
        """Handlers are the user's code, so call this when nothing is half done."""
        while self._unlogged:
            logging.getLogger("callq").warning("%s", self._unlogged.pop(0))
