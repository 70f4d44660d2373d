"""Prints seeded random requests in the format of iproto-cases: random_requests.py SEED CASES.

Recording them on Tarantool 3 and checking them on lycosa compares the two. With a third argument,
there are also requests that Tarantool 3.3 answers wrongly or crashes on. The comments name them.
"""

import json
import random
import sys

rng = random.Random(int(sys.argv[1]))
pick = rng.choice
IS_RECKLESS = len(sys.argv) > 3

DECIMALS = ["0", "2", "2.00", "-1.5", "0.1", "1E+10", "12345678901234567890.5"]
# Its hint is wrong, so a search misses smaller keys.
DECIMALS += ["9" * 38] * IS_RECKLESS
VALUES = {
    "unsigned": [0, 1, 2, 3, 5, 255, 2**53 + 1, 2**64 - 1],
    "negative": [-1, -2, -200, -(2**63)],
    "double": [0.0, 0.1, 1.5, 2.0, -1.5, 1e10, 2.0**53, {"$f32": 1.5}, {"$f32": 3.0}],
    "decimal": [{"$dec": text} for text in DECIMALS],
    "string": ["", "a", "A", "á", "ab", "abc", "b", "ss", "ß", "е", "ё", "й", "abcdefghi", "a b"],
    "boolean": [False, True],
    "varbinary": [{"$bin": digits} for digits in ["", "00", "61", "6162", "ff"]],
    "uuid": [{"$uuid": f"{n}0000000-0000-4000-8000-00000000000{9 - n}"} for n in range(4)],
    "datetime": [
        {"$ext": [4, d]} for d in ["64" + "00" * 7, "ff" * 8, "64" + "00" * 7 + "01" * 4 + "00" * 4]
    ],
}
VALUES["integer"] = VALUES["unsigned"] + VALUES["negative"]
VALUES["number"] = VALUES["integer"] + VALUES["double"] + VALUES["decimal"]
VALUES["scalar"] = [value for values in VALUES.values() for value in values]
VALUES["int8"] = [-128, -1, 0, 5, 127, 128]
VALUES["uint16"] = [0, 1, 65535, 65536]
TYPES = [name for name in VALUES if name != "negative"]
PATHS = ["", "", "", "", "a", "b.c", "[1]", "[2].a", "[*]", "[*].a", "a[*]"]


def chance(share):
    return rng.random() < share


def anything(depth=2):
    if depth and chance(0.25):
        return [anything(depth - 1) for _ in range(rng.randrange(4))]
    if depth and chance(0.33):
        return {key: anything(depth - 1) for key in rng.sample("abcd", rng.randrange(5))}
    return None if chance(0.1) else pick(VALUES[pick(["unsigned", "number", "string", "scalar"])])


def value_of(kind):
    return anything() if chance(0.04) else None if chance(0.06) else pick(VALUES[kind])


def field_value(kind, path):
    """A value that mostly has one of type `kind` at `path`."""
    if not path:
        return value_of(kind)
    if chance(0.08):
        return anything()
    if path.startswith("[*]"):
        return [field_value(kind, path[3:]) for _ in range(rng.randrange(4))]
    if path.startswith("["):
        return [0] * (int(path[1]) - 1) + [field_value(kind, path[3:])]
    path = path.lstrip(".")
    return {"d": 1, path[0]: field_value(kind, path[1:])}


def operation(names):
    field = pick([rng.randint(-3, 7), pick(names)])
    if chance(0.45):
        steps = [
            pick([".a", ".b", ".c", ".d", "[1]", "[2]", "[3]"]) for _ in range(rng.randint(1, 2))
        ]
        field = pick([f"[{rng.randint(2, 6)}]", "[6]", pick(names)]) + "".join(steps)
    symbol = pick("==!#++-&|^:")
    if symbol == ":":
        return [symbol, field, rng.randint(-3, 4), rng.randint(-2, 3), pick(["X", ""])]
    arguments = {"=": anything(), "!": anything(), "#": rng.randint(1, 2)}
    kind = "number" if symbol in "+-" else "unsigned"
    return [symbol, field, arguments.get(symbol, pick(VALUES[kind]))]


def case(space):
    columns = [(pick(TYPES), "" if number == 0 else pick(PATHS)) for number in range(5)]
    names = [f"f{number}" for number in range(len(columns))]
    declared = [
        {"name": name, "type": "any" if path or chance(0.5) else kind, "is_nullable": number > 0}
        for number, (name, (kind, path)) in enumerate(zip(names, columns, strict=True))
    ]
    indexes, nullable = {}, {}

    def define(number):
        usable = [f for f in range(5) if number or "*" not in columns[f][1] or chance(0.1)]
        count = min(len(usable), rng.randint(1, 2))
        fields = [0] if number == 0 and chance(0.7) else rng.sample(usable, count)
        # A hash ignores the path of a part whose field follows the one before.
        is_hash = chance(0.12) and (IS_RECKLESS or not any(columns[f][1] for f in fields[1:]))
        parts = []
        for field in fields:
            kind, path = columns[field]
            part = {"field": field, "type": kind}
            if path:
                part["path"] = path
            is_nullable = number > 0 and not is_hash and chance(0.6)
            if path and not IS_RECKLESS:
                # Otherwise nil gets into a part that is not nullable.
                is_nullable = nullable.setdefault(field, is_nullable or "[*]." in path)
            if is_nullable:
                part |= {"is_nullable": True, "exclude_null": chance(0.25)}
            if kind in ("string", "scalar") and chance(0.4):
                part["collation"] = rng.randint(1, 3)
            if not is_hash and chance(0.2):
                part["sort_order"] = "desc"
            parts.append(part)
        is_hash &= number > 0
        indexes[number] = (fields, is_hash)
        options = {"unique": number == 0 or is_hash or chance(0.3)}
        row = [space, number, f"i{number}", "hash" if is_hash else "tree", options, parts]
        return {"op": "insert", "space": 288, "tuple": row}

    def row(lengths=(6, 6, 6, 6, 5, 2)):
        return ([field_value(*column) for column in columns] + [anything(3)])[: pick(lengths)]

    def key(number, is_whole):
        fields = indexes[number][0]
        return [value_of(columns[f][0]) for f in fields[: None if is_whole else rng.randint(0, 2)]]

    yield {"case": f"random-{space}"}
    yield {"op": "insert", "space": 280, "tuple": [space, 1, f"s{space}", "memtx", 0, {}, declared]}
    yield define(0)
    keys = []
    for step in range(150):
        if step in (0, 1, 60):
            yield define(len(indexes))
        number, share = pick(list(indexes)), rng.random()
        operations = [operation(names) for _ in range(pick([1, 1, 2, 3]))]
        if share < 0.3:
            request = {"op": pick(["insert", "replace"]), "tuple": row()}
            if indexes[0][0] == [0]:
                keys.append(request["tuple"][:1])
        elif share < 0.55:
            number = 0 if keys and chance(0.8) else number
            request = {
                "op": "update",
                "index": number,
                "tuple": operations,
                "index_base": pick([0, 1]),
            }
            request["key"] = pick(keys) if keys and number == 0 else key(number, True)
        elif share < 0.65:
            request = {"op": "upsert", "tuple": row(), "ops": operations}
        elif share < 0.7:
            request = {"op": "delete", "index": number, "key": key(number, True)}
        elif indexes[number][1]:
            request = {"op": "select", "index": number, "key": key(number, True), "limit": 9}
        else:
            request = {
                "op": "select",
                "index": number,
                "key": key(number, False),
                "limit": pick([2, 99]),
            }
            request |= {
                "iterator": rng.randrange(7),
                "offset": pick([0, 0, 1]),
                "fetch_position": True,
            }
            if chance(0.3):
                yield request | {"space": space}
                request = (
                    request | {"key": [], "after_position": ""}
                    if chance(0.5)
                    # It reads past the end of a short one.
                    else request | {"after_tuple": row([6])}
                )
        yield request | {"space": space}
        if request["op"] == "upsert":
            yield {"op": "select", "space": space, "key": request["tuple"][:1], "limit": 3}
    for number in reversed(indexes):
        yield {"op": "delete", "space": 288, "key": [space, number]}
    yield {"op": "delete", "space": 280, "key": [space]}


ODD = [None, True, False, 0, 1, 2, -1, 1.5, 200, 40000, 2**32, "", "x", "a\nb", [], [1], {}]
SPACE_OPTIONS = {
    "type": ["normal", "data-temporary", "temporary", "Normal"],
    "temporary": [True, False],
    "group_id": [0, 1, 2],
    "is_sync": [False],
    "defer_deletes": [False],
    "view": [False],
    "checks": [[]],
    "other": [1],
}
FIELD_OPTIONS = {
    "name": ["a", "b", "c", "d", "e"],
    "type": TYPES + ["any", "array", "map", "STR", "*"],
    "is_nullable": [True, False],
    "nullable_action": ["none", "abort", "default"],
    "collation": [0, 1, 3, 999],
    "default": [1, -1, 1.5, None],
    "compression": ["none", "zip"],
    "other": [1],
}
INDEX_OPTIONS = {
    "unique": [True, False],
    "hint": [True, False],
    "dimension": [2, 3],
    "distance": ["euclid", "Manhattan"],
    "page_size": [1024],
    "range_size": [512, 2**30],
    "run_count_per_level": [2],
    "run_size_ratio": [3.5],
    "bloom_fpr": [0.05],
    "other": [1],
}
PART_OPTIONS = {
    "field": [0, 1, 2, 3],
    "type": TYPES + ["any", "array", "map", "interval", "NUM"],
    "path": PATHS + ["[*][*]", "a..b", "[0]"],
    "collation": [0, 1, 3, 999],
    "is_nullable": [True, False],
    "nullable_action": ["none", "abort", "default"],
    "exclude_null": [True, False],
    "sort_order": ["asc", "desc", "undef", "DESC"],
    "other": [1],
}


def mostly(value, share=0.03):
    return pick(ODD) if chance(share) else value


def some(known, usual=()):
    names = [name for name in known if chance(0.97 if name in usual else 0.07)]
    options = {name: mostly(pick(known[name]), 0.05) for name in names}
    # Tarantool takes an unknown type of space for a temporary one. lycosa refuses it.
    if known is SPACE_OPTIONS and options.get("type") in ("", "x", "a\nb"):
        del options["type"]
    return {"$map": [[1, 1]]} if chance(0.01) else mostly(options, 0.01)


def definitions(space):
    """Rows of _space and _index, many of them malformed."""
    yield {"case": f"definitions-{space}"}
    for _ in range(12):
        for step in range(8):
            if step < 2 or chance(0.2):
                fields = [some(FIELD_OPTIONS, ("name", "type")) for _ in range(rng.randrange(4))]
                engine, count = pick(["memtx"] * 30 + ["MEMTX", "e" * 17]), pick([0] * 9 + [2])
                rest = [mostly(f"s{space}"), mostly(engine), mostly(count), some(SPACE_OPTIONS)]
                table, row = 280, [space, 1, *rest, mostly(fields)]
            else:
                has_pairs, parts = chance(0.3), []
                for _ in range(pick([0] + [1, 1, 2] * 9)):
                    pair = [mostly(pick(PART_OPTIONS[name])) for name in ("field", "type")]
                    # It drops the high bits of a field's number in a pair.
                    pair[0] = 1 if pair[0] == 2**32 else pair[0]
                    is_pair = has_pairs != chance(0.03)
                    parts.append(mostly(pair) if is_pair else some(PART_OPTIONS, ("field", "type")))
                number = pick([0, 0, 1, 2] * 9 + [128, 2**32])
                kind = pick(["tree"] * 9 + ["hash", "HASH", "other"])
                kind = pick(["bitset", "rtree"]) if number and chance(0.1) else kind
                rest = [mostly(f"i{number}"), mostly(kind), some(INDEX_OPTIONS), mostly(parts)]
                table, row = 288, [space, number, *rest]
            row = (row + [1])[: len(row) + pick([0] * 60 + [-1, 1])]
            yield {"op": "replace", "space": table, "tuple": row}
        for number in (2, 1, 0):
            yield {"op": "delete", "space": 288, "key": [space, number]}
        yield {"op": "delete", "space": 280, "key": [space]}


for space in range(1001, 1001 + int(sys.argv[2])):
    for line in (definitions if space % 3 == 0 else case)(space):
        print(json.dumps(line))
