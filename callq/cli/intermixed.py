"""Lets options come between a command's other words."""

from typing import Any


def allow_options_anywhere(parser: Any) -> None:
    """Up to Python 3.12, argparse would refuse the last word of `FILE --workers 2 TARGET`."""
    parse = parser.parse_known_args

    def parse_all(words: Any = None, namespace: Any = None) -> Any:
        arguments, rest = parse(words, namespace)
        if not rest:
            return arguments, rest
        parser.parse_known_args = parse  # The intermixed parser calls this method.
        try:
            return parser.parse_known_intermixed_args(words, namespace)
        finally:
            parser.parse_known_args = parse_all

    parser.parse_known_args = parse_all
