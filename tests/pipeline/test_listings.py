"""The quick way to match a folder's names gives what `fnmatch` gives."""

import fnmatch as matching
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


def test_a_pattern_for_each_name_tries_only_a_few_names(monkeypatch):
    listing, tried, match = Listing([f"site_{n}_a.csv" for n in range(1000)]), [], matching.filter
    monkeypatch.setattr(matching, "filter", lambda *x: tried.append(len(x[0])) or match(*x))
    for n in range(1000):
        assert listing.matching([f"*_{n}_*.csv"]) == [f"site_{n}_a.csv"]
    assert max(tried[100:]) < 20
