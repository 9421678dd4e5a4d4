"""The release of format 2 built `store` from this, with UNIT=m and no locale or TZ set.

It did so with 2 in number.txt, and then with 1.
"""

import glob
import os
import random
import subprocess
from dataclasses import dataclass
from pathlib import Path

import callq

pipe = callq.Pipeline("store")


@dataclass
class Point:
    x: int


@pipe.target
def number():
    return int(Path("number.txt").read_text())


@pipe.target
def label(number):
    return f"{number} {os.environ['UNIT']}"


@pipe.target(file=True)
def sites():
    return sorted(glob.glob("sites/*.txt"))


@pipe.target(map="sites")
def points(sites):
    return Point(int(Path(sites).read_text()) * 1000 + random.randrange(1000))


@pipe.target(map={"size": [10, 10]})
def draws(size):
    return size * 1000 + random.randrange(1000)


@pipe.target
def lines():
    return int(subprocess.check_output("wc -l < number.txt", shell=True))


@pipe.target
def inverse(number):
    return 1 / (number - 1)
