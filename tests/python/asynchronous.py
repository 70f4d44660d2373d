"""Drives a node that has space 512 with asynctnt: asynchronous.py HOST:PORT PASSWORD."""

import asyncio
import datetime
import sys
import uuid
from decimal import Decimal

import asynctnt


async def main():
    host, port = sys.argv[1].rsplit(":", 1)
    db = asynctnt.Connection(host=host, port=int(port), username="admin", password=sys.argv[2])
    await db.connect()
    await asyncio.gather(*(db.insert("s512", [n, n]) for n in range(500)))
    assert len(await db.select("s512")) == 500
    assert [row[0] for row in await db.select("s512", [2], iterator="LT")] == [1, 0]

    moment = datetime.datetime(2020, 1, 2, 3, 4, 5)
    typed = [500, Decimal("1.10"), uuid.uuid4(), moment]
    await db.insert("s512", typed)
    updated = await db.update("s512", [500], [["+", 1, Decimal("0.01")]])
    assert list(updated[0]) == [500, Decimal("1.11"), *typed[2:]], updated

    stream = db.stream()
    await stream.begin()
    await stream.delete("s512", [0])
    assert len(await db.select("s512", [0])) == 1
    await stream.commit()
    assert (await db.call("box.space.s512:count")).body == [500]

    fields = [{"name": "id", "type": "unsigned"}, {"name": "legs", "type": "unsigned"}]
    await db.insert("_space", [600, 1, "late", "memtx", 0, {}, fields])
    await db.insert("_index", [600, 0, "pk", "tree", {}, [[0, "unsigned"]]])
    await db.refetch_schema()
    assert (await db.insert("late", {"id": 1, "legs": 8}))[0]["legs"] == 8
    await db.disconnect()


asyncio.run(main())
