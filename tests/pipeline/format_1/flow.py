"""callq 0.1.0 built `store` from this: once with 1 in number.txt, and then with "one"."""

import random
from dataclasses import dataclass
from pathlib import Path

import callq

pipe = callq.Pipeline("store")


@dataclass
class Point:
    x: int


@pipe.target
def sizes():
    return [1, 2]


@pipe.target(map="sizes")
def points(sizes):
    return Point(sizes * 1000 + random.randrange(1000))


@pipe.target(map="sizes", cue="never")
def costly(sizes):
    return sizes * 10


@pipe.target(file=True)
def source():
    return "number.txt"


@pipe.target
def number(source):
    return int(Path(source).read_text())


@pipe.target
def blocked(number):
    return number + 1
