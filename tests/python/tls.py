"""Writes over TLS, with a client certificate: tls.py PASSWORD HOST:PORT CA CERT KEY"""

import sys

import tarantool

password, address, ca, cert, key = sys.argv[1:]
host, port = address.rsplit(":", 1)
connection = tarantool.Connection(
    host,
    int(port),
    user="admin",
    password=password,
    transport="ssl",
    ssl_ca_file=ca,
    ssl_cert_file=cert,
    ssl_key_file=key,
)
assert connection.insert("s512", [1, "x" * 100_000]).data == [[1, "x" * 100_000]]
