"""Tasks for the two apps beside this file. They leave marks in the current folder."""

import itertools
import os
import signal
import sys
import time
from pathlib import Path

import callq


def hold(name):
    callq.current().progress(f"holding {name}")
    try:
        Path(f"{name}.started").touch()
        while not Path(f"{name}.released").exists():
            time.sleep(0.01)
        return f"released {name}"
    finally:
        Path(f"{name}.ended").touch()


def act(what):
    if what == "crash":
        print("private words", file=sys.stderr, flush=True)
        os._exit(1)
    if what == "raise":
        raise ValueError("private words")
    if what == "exit":
        sys.exit(3)
    if what == "chatter":
        try:
            for count in itertools.count():
                callq.current().progress(f"chatter {count} " + "x" * 10_000_000)
                time.sleep(0.3)
        finally:
            Path("chatter.ended").touch()
    if what == "deaf":
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    return os.getpid() if what == "pid" else hold(what)


def lines(what):
    yield {"text": "two\nlines \u2028 <b>", "path": Path("a")}
    if what == "flood":
        try:
            while True:
                yield "x" * 100_000
        finally:
            Path("flood.ended").touch()
    yield float("nan") if what == "nan" else act(what)
