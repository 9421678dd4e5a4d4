"""Code as bytes, by which the clients of a named queue tell that they have the same function."""

import marshal

from callq.shipping.objects.code import nested, to_bytes


def test_code_has_the_same_bytes_whoever_else_holds_its_constants():
    source = "lambda items: (items[1:3], 2.5, 'two words')"
    first, second = (compile(source, "script", "eval") for _ in range(2))
    held = [list(each.co_consts) for each in nested(first)]
    assert held and to_bytes(first) == to_bytes(second)
    assert eval(marshal.loads(to_bytes(first)))("abcd") == ("bc", 2.5, "two words")
