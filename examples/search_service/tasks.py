"""What the workers run.

The encoder and the documents' vectors are one resource, so a swap replaces them together. A task
sees one version of it, so no comparison can mix two models.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from model import Encoder, Variant, Vectors

import callq

MOST_NOTES = 2_000  # the oldest is then forgotten


class Query(NamedTuple):
    text: str
    limit: int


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
    """Texts with their vectors. It keeps no encoder, so that a swap can free the old one."""

    def __init__(self, encoder: Encoder, texts: Sequence[str] = ()) -> None:
        self.variant, self.texts = encoder.variant, list(texts)
        self._vectors = list(encoder.embed(texts))

    def nearest(self, wanted: Vectors, limit: int) -> Ranking:
        scores = [float(vector @ wanted) for vector in self._vectors]
        hits = sorted(map(Hit, self.texts, scores), key=lambda hit: -hit.score)
        return Ranking(self.variant, hits[:limit])

    def add(self, text: str, vector: Vectors) -> None:
        self.texts = [*self.texts, text][-MOST_NOTES:]
        self._vectors = [*self._vectors, vector][-MOST_NOTES:]


class Searcher:
    """Each worker builds one, and keeps it."""

    def __init__(self, variant: Variant) -> None:
        self._encoder = Encoder(variant)
        documents = Path(__file__).with_name("documents.txt").read_text("utf-8").splitlines()
        self._documents = Index(self._encoder, documents)

    def search(self, queries: list[Query]) -> list[Ranking]:
        """Takes a batch: the queries of all the visitors who were waiting."""
        vectors = self._encoder.embed([query.text for query in queries])
        return [
            self._documents.nearest(vector, query.limit)
            for query, vector in zip(queries, vectors, strict=True)
        ]

    def rank(self, query: Query, texts: list[str]) -> Ranking:
        (wanted,) = self._encoder.embed([query.text])
        return Index(self._encoder, texts).nearest(wanted, query.limit)

    def embed_each(self, texts: list[str]) -> Iterator[Embedding]:
        for position, text in enumerate(texts):
            (vector,) = self._encoder.embed([text])
            yield Embedding(position, self._encoder.variant, vector.tolist())

    def take_note(self, note: str) -> Ranking:
        """Keep a note in the session, and return the earlier notes that are most like it."""
        session = callq.current().session
        notes: Index = getattr(session, "notes", None) or Index(self._encoder)
        if notes.variant != self._encoder.variant:  # a session outlives a swap
            notes = Index(self._encoder, notes.texts)
        (vector,) = self._encoder.embed([note])
        related = notes.nearest(vector, limit=3)
        notes.add(note, vector)
        session.notes = notes
        return related


class Reranker:
    """Compares texts token by token, which is finer than one vector for each, and much slower."""

    def __init__(self) -> None:
        self._encoder = Encoder("full")

    def rerank(self, found: Ranking, query: Query) -> Ranking:
        wanted = self._encoder.embed_tokens(query.text)
        for hit in found.hits:
            matches = wanted @ self._encoder.embed_tokens(hit.text).T
            hit.score = float(matches.max(axis=1).mean())
        return Ranking(found.model, sorted(found.hits, key=lambda hit: -hit.score)[: query.limit])
