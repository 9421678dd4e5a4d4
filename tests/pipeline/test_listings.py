"""The quick way to match a folder's names gives what `fnmatch` gives."""

import random
from fnmatch import fnmatch

from callq.pipeline.observed.listings import Listing


def test_it_finds_what_matching_each_name_finds():
    draw = random.Random(0)

    def word(pieces):
        return "".join(draw.choices(pieces, k=draw.randint(1, 4)))

    names = sorted({word("ab.[]!") + draw.choice(["", "/"]) for _ in range(200)})
    listing = Listing(names)
    for _ in range(500):
        pattern = word([*"ab.*?[]!/", "[ab]", "[!a]", "[]]"])
        expected = [x for x in names if fnmatch(x, pattern) or fnmatch(x.rstrip("/"), pattern)]
        assert listing.matching([pattern]) == expected, pattern
