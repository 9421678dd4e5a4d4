"""The one line that stands for a failed attempt."""

import traceback

import pytest

from callq.jobs import FailedAttempt


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def raised(error, cause=None, note=None):
    try:
        if note:
            error.add_note(note)
        raise error from cause
    except BaseException as caught:
        return caught


@pytest.mark.parametrize(
    ("error", "headline"),
    [
        (raised(ValueError("bad\nsee above"), note="a note"), "ValueError: bad"),
        (raised(OSError("outer"), cause=raised(KeyError("inner"))), "OSError: outer"),
        (raised(MemoryError()), "MemoryError"),
    ],
)
def test_an_exception_and_its_printed_traceback_have_one_headline(error, headline):
    assert FailedAttempt.of(error).headline == headline
    assert FailedAttempt.of("".join(traceback.format_exception(error))).headline == headline


@pytest.mark.parametrize(
    ("error", "headline"),
    [
        (
            ExceptionGroup("a", [ExceptionGroup("b", [OSError("c")])]),
            "ExceptionGroup: a: ExceptionGroup: b: OSError: c",
        ),
        (Unprintable(), "Unprintable: <exception str() failed>"),
        (SyntaxError("no", ("a.py", 1, 1, "x y")), "SyntaxError: no (a.py, line 1)"),
        (ValueError("\n\nlate \udc80"), "ValueError: late \\udc80"),
        ("WorkerCrashed: SIGSEGV\r\nExtension modules: msgpack", "WorkerCrashed: SIGSEGV"),
        ("", ""),
    ],
)
def test_an_odd_error_has_a_useful_headline(error, headline):
    assert FailedAttempt.of(error).headline == headline
