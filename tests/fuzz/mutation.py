"""Damaging a valid input: its bytes, or its structure, which gets past checksums and syntax."""

import copy

_BYTES = [
    *(bytes([each]) for each in b"\x00\x7f\x80\xff\n\r\t \"',:{}[]&*!|>%@#$-./\\0"),
    *(b"\xff" * width for width in (2, 4, 8)),
    *(b"\xef\xbb\xbf", b"\xed\xa0\x80", b"\\ud800", b"\\u0000", b"---\n", b"<<: ", b"!!binary ", b"!!set "),
    *(b"${", b"???", b"1e999", b"9" * 5000, b"[" * 2000, b"{a: " * 100, b"%2e%2e/", b"://"),
]
_VALUES = [
    *(None, True, False, 0, 1, -1, 3, 0.5, 1e300, float("inf"), float("nan")),
    *(2**power + step for power in (16, 31, 47, 63, 64) for step in (-1, 0)),
    *(
        "",
        " ",
        "a",
        "0",
        "-1",
        "..",
        "/",
        "\x00",
        "\n",
        "é\U0001f600",
        "a" * 300,
        "a" * 70_000,
        "1Gi",
        "1e99999",
    ),
    *("${name}", "${a.b}", "${oc.env:UNSET_IN_TESTS}", "???", "--port", "--a=", "{", "[]"),
    *([], [[]], [None], ["a"], [0], [2**47, 2**47], [0, 2**47], [{}], {}, {"a": None}, {"name": 1}, {"": {}}),
]


def damaged_bytes(chance, data):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at = chance.randrange(len(data) + 1)
        piece = chance.choice(
            [b"", chance.choice(_BYTES), chance.randbytes(1), data[chance.randint(0, at) :][:40]]
        )
        data[at : at + chance.choice([0, 1, len(piece), len(piece), 16, len(data)])] = piece
    return bytes(data)


def damaged_value(chance, value):
    """Some of its parts are replaced, by an awkward value or by another of its parts, or are left out."""
    root = [copy.deepcopy(value)]
    for _ in range(chance.choice([1, 1, 2, 3])):
        places = list(_places(root))
        (parent, key), (other, other_key) = chance.choice(places), chance.choice(places)
        if chance.random() < 0.15 and parent is not root:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(chance.choice(_VALUES) if chance.random() < 0.8 else other[other_key])
    return root[0]


def _places(parent):
    for key in parent if isinstance(parent, dict) else range(len(parent)):
        yield parent, key
        if isinstance(parent[key], dict | list):
            yield from _places(parent[key])
