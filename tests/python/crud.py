"""Uses a router with the crud methods of the `tarantool` package: crud.py HOST:PORT PASSWORD."""

import sys

import tarantool
from tarantool.error import CrudModuleError, CrudModuleManyError

host, port = sys.argv[1].rsplit(":", 1)
db = tarantool.Connection(host, int(port), user="admin", password=sys.argv[2])


def refusal(kind, action):
    try:
        action()
    except kind as error:
        return error
    raise AssertionError("the request was not refused")


def values(result):
    return [row[:3] for row in result.rows]


assert values(db.crud_insert("spiders", [1, "Lycosa", 8])) == [[1, "Lycosa", 8]]
assert values(db.crud_insert_object("spiders", {"id": 2, "name": "Hogna", "age": 3})) == [
    [2, "Hogna", 3]
]
duplicate = refusal(CrudModuleError, lambda: db.crud_insert("spiders", [1, "again", 0]))
assert "Duplicate key exists" in duplicate.message

db.crud_insert_many("spiders", [[key, "many", key] for key in range(10, 20)])
db.crud_insert_object_many("spiders", [{"id": 20, "name": "many", "age": 20}])
partly = refusal(
    CrudModuleManyError, lambda: db.crud_insert_many("spiders", [[10, "x", 0], [21, "many", 21]])
)
assert (values(partly.success_list), partly.errors_list[0].operation_data[0]) == (
    [[21, "many", 21]],
    10,
)

db.crud_replace("spiders", [1, "Lycosa", 9])
db.crud_replace_object("spiders", {"id": 3, "name": "Pardosa", "age": 1})
db.crud_replace_many("spiders", [[4, "Arctosa", 1]])
db.crud_replace_object_many("spiders", [{"id": 5, "name": "Alopecosa", "age": 1}])
db.crud_upsert("spiders", [3, "", 0], [["+", "age", 1]])
db.crud_upsert_object("spiders", {"id": 3, "name": "", "age": 0}, [["+", 3, 1]])
db.crud_upsert_many("spiders", [[[3, "", 0], [["+", "age", 1]]]])
db.crud_upsert_object_many("spiders", [[{"id": 3, "name": "", "age": 0}, [["+", "age", 1]]]])
assert values(db.crud_update("spiders", 3, [["+", "age", 1]])) == [[3, "Pardosa", 6]]
assert values(db.crud_delete("spiders", 4)) == [[4, "Arctosa", 1]]
assert db.crud_get("spiders", 4).rows == []

found = db.crud_get("spiders", 1, {"fields": ["name", "age"]})
assert db.crud_unflatten_rows(found.rows, found.metadata) == [{"name": "Lycosa", "age": 9}]
page = db.crud_select("spiders", [["==", "name", "many"], [">", "age", 11]], {"first": 3})
assert [row[0] for row in page.rows] == [12, 13, 14]
rest = db.crud_select("spiders", [["==", "name", "many"]], {"after": page.rows[-1]})
assert [row[0] for row in rest.rows] == list(range(15, 22))
assert (
    db.crud_min("spiders", "name").rows[0][0],
    db.crud_max("spiders", "primary").rows[0][0],
) == (
    5,
    21,
)
assert (db.crud_len("spiders"), db.crud_count("spiders", [["<", "age", 9]])) == (16, 3)
assert [it["status"] for it in db.crud_storage_info().values()] == ["running", "running"]
assert db.crud_stats() is None

# The client finds the space through the router, and its plain requests are routed too.
assert db.select("spiders", 2)[0][:2] == [2, "Hogna"]
assert db.crud_truncate("spiders") is True
assert db.crud_len("spiders") == 0
