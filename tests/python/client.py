"""Drives an empty node with the `tarantool` package from PyPI: client.py HOST:PORT PASSWORD."""

import sys

import tarantool

host, port = sys.argv[1].rsplit(":", 1)
password = sys.argv[2]


def refusal(action):
    try:
        action()
    except tarantool.error.DatabaseError as error:
        return str(error)
    raise AssertionError("the request was not refused")


def connect(**login):
    return tarantool.Connection(host, int(port), **login)


assert "credentials are invalid" in refusal(lambda: connect(user="admin", password="wrong"))
db = connect(user="admin", password=password)
assert db.ping(notime=True) == "Success"

fields = [
    {"name": "id", "type": "unsigned"},
    {"name": "name", "type": "string"},
    {"name": "legs", "type": "unsigned"},
]
db.insert("_space", [512, 1, "spiders", "memtx", 0, {}, fields])
db.insert("_index", [512, 0, "primary", "tree", {"unique": True}, [[0, "unsigned"]]])
db.insert("_index", [512, 1, "name", "tree", {"unique": True}, [[1, "string"]]])

spiders = db.space("spiders")
assert spiders.insert([1, "lycosa", 8]).data == [[1, "lycosa", 8]]
assert spiders.replace([2, "pardosa", 8]).data == [[2, "pardosa", 8]]
assert "Duplicate key exists" in refusal(lambda: spiders.insert([9, "lycosa", 8]))
assert spiders.update(1, [("+", "legs", 1)]).data == [[1, "lycosa", 9]]
for _ in range(2):
    spiders.upsert([3, "hogna", 0], [("+", 2, 1)])
assert spiders.select("pardosa", index="name").data == [[2, "pardosa", 8]]
assert [row[0] for row in spiders.select(index="name")] == [3, 1, 2]
assert spiders.delete(2).data == [[2, "pardosa", 8]]

assert db.call("box.info").data[0]["status"] == "running"
assert db.call("box.snapshot").data == ["ok"]
db.call("box.cfg", {"read_only": True})
assert "read-only instance" in refusal(lambda: spiders.insert([4, "arctosa", 8]))
assert "denied for user 'guest'" in refusal(lambda: connect().select(512))
