"""The first callq of format 3 built `store` from this, with no locale or TZ set.

It did so with each of 1 to 9 in number.txt, so that the earlier results are in the archive.
"""

from pathlib import Path

import callq

pipe = callq.Pipeline("store")


def scale(n):
    return n * int(Path("number.txt").read_text()) % 7


@pipe.target(map={"n": range(10)})
def scaled(n):
    return scale(n)


@pipe.target
def total(scaled):
    return sum(scaled)
