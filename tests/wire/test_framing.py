"""Messages survive being cut anywhere."""

from collections import deque

import hypothesis.strategies as st
import pytest
from hypothesis import given, settings

from callq.wire import framing
from callq.wire.messages import LARGE

parts = st.builds(bytes.__mul__, st.binary(max_size=3), st.sampled_from([1, 7, LARGE]))
messages = st.lists(st.tuples(st.integers(0, 2**64 - 1), parts, st.lists(parts, max_size=3)))
examples = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def plain(received):
    return [(number, bytes(head), list(map(bytes, frames))) for number, head, frames in received]


@examples
@given(messages, st.randoms())
def test_messages_are_put_back_together_from_chunks_of_any_size(sent, chance):
    unsent, decoder, received = deque(framing.encode(sent)), framing.Decoder(), []
    while unsent:
        size = chance.choice([1, 2, 19, 20, 21, 1000, 3 * LARGE])
        if decoder.in_message and chance.random() < 0.5:  # as a reader that saves a copy does
            space = decoder.spaces()[0]
            chunk = framing.take(unsent, min(size, len(space)))
            space[: len(chunk)] = chunk
            received += decoder.filled(len(chunk))
        else:
            received += decoder.feed(framing.take(unsent, size))
    assert plain(received) == sent
    assert not any(frame.readonly for _, _, frames in received for frame in frames)


@examples
@given(messages)
def test_whole_pieces_are_adopted_and_large_frames_never_copied(sent):
    pieces = [memoryview(bytearray(piece)) for piece in framing.encode(sent)]
    decoder = framing.Decoder()
    received = [message for piece in pieces for message in decoder.adopt(piece)]
    assert plain(received) == sent
    large = [frame for _, _, frames in received for frame in frames if len(frame) >= LARGE]
    assert all(any(frame is piece for piece in pieces) for frame in large)


def test_bytes_of_another_protocol_are_refused():
    with pytest.raises(ValueError, match="protocol"):
        framing.Decoder().feed(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
