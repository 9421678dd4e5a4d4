"""What the workers run.

Vectors are compared only in the worker that made them, within one task. A swap happens between
tasks, so no comparison can mix two models.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import model

import callq


@dataclass
class Hit:
    text: str
    score: float


@dataclass
class Ranking:
    model: str
    hits: list[Hit]


@dataclass
class Embedding:
    position: int
    model: str
    vector: list[float]


class Index:
    """Texts with their vectors, which are made again when the model has changed."""

    def __init__(self, texts: Sequence[str] = ()) -> None:
        self.texts = list(texts)
        self._variant, self._vectors = model.loaded().variant, list(model.embed(texts))

    def search(self, query: str, limit: int) -> Ranking:
        if (variant := model.loaded().variant) != self._variant:
            self._variant, self._vectors = variant, list(model.embed(self.texts))
        (wanted,) = model.embed([query])
        scores = [float(vector @ wanted) for vector in self._vectors]
        hits = sorted(map(Hit, self.texts, scores), key=lambda hit: -hit.score)
        return Ranking(variant, hits[:limit])

    def add(self, text: str) -> None:
        self._vectors.extend(model.embed([text]))
        self.texts.append(text)


def load(variant: model.Variant) -> None:
    model.load(variant)
    documents = Path(__file__).with_name("documents.txt").read_text("utf-8").splitlines()
    callq.current().state.index = Index(documents)


def search(query: str, limit: int) -> Ranking:
    index: Index = callq.current().state.index
    return index.search(query, limit)


def rank(query: str, texts: list[str], limit: int) -> Ranking:
    return Index(texts).search(query, limit)


def embed_each(texts: list[str]) -> Iterator[Embedding]:
    for position, text in enumerate(texts):
        yield Embedding(position, model.loaded().variant, model.embed([text])[0].tolist())


def take_note(note: str) -> Ranking:
    """Keep a note in the session, and return the earlier notes that are most like it."""
    session = callq.current().session
    if not hasattr(session, "notes"):
        session.notes = Index()
    related: Ranking = session.notes.search(note, limit=3)
    session.notes.add(note)
    return related
