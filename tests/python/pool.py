"""Drives a master and its replica through ConnectionPool: pool.py PASSWORD HOST:PORT..."""

import sys

import tarantool
from tarantool import Mode

addresses = [address.rsplit(":", 1) for address in sys.argv[2:]]
pool = tarantool.ConnectionPool(
    [{"host": host, "port": int(port)} for host, port in addresses],
    user="admin",
    password=sys.argv[1],
)
assert pool.insert("s512", [1, "pooled"]).data == [[1, "pooled"]]
assert pool.select("s512", 1, mode=Mode.RW).data == [[1, "pooled"]]
assert pool.call("box.info", mode=Mode.RO).data[0]["id"] == 2
assert pool.call("box.info", mode=Mode.RW).data[0]["id"] == 1
pool.close()
