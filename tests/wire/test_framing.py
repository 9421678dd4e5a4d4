"""Notes survive being cut anywhere."""

from collections import deque

import pytest

from callq_backends.remote import notes


@pytest.mark.parametrize("size", [1, 2, 7, 13, 1000])
def test_notes_are_put_back_together_from_chunks_of_any_size(size):
    sent = [
        (["beat"], []),
        (["message", 1, 2**40], [b"head", b"", bytes(range(256)), b""]),
        (["launch", {"NAME": "h\xe9 \udcff"}], [b""]),
    ]
    unsent = deque(piece for fields, frames in sent for piece in notes.pack(*fields, frames=frames))
    assembler, received = notes.Assembler(), []
    while chunk := notes.take_chunk(unsent, size):
        assert len(chunk) <= size
        received += assembler.feed(chunk)
    assert received == sent
