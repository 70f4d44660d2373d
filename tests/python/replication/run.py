"""Runs the tests in test/replication of a Tarantool checkout on a program, with memtx.

Usage: run.py PROGRAM CHECKOUT [TEST...]

A test's `.result` file has each statement with its answer. Answers are compared as YAML values.
With no TEST, all that need no error injection are run. The files of a failed test are kept.
A program that names itself lycosa must fail just those that docs/compatibility.md lists.
"""

import re
import shutil
import socketserver
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml
from servers import Servers

TESTS_AT_ONCE = 8
# Later differences mostly follow from the first ones.
MAX_DIFFERENCES = 4
# Its one injection only slows a relay.
HARMLESS_INJECTION = "recover_missing_xlog.test.lua"
DIFFERENCES = Path(__file__).resolve().parents[3] / "docs/compatibility.md"


def statements(result: str, servers: Servers) -> Iterator[tuple[str, str | None]]:
    """Gives each statement with its answer. A command that ends the connection gives no answer."""
    margin = " | " if result.startswith("-- test-run result file version 2") else ""
    lines, statement = iter(result.splitlines()), ""
    for line in lines:
        if line == margin + "---" and statement:
            answer = "".join(
                f"{it.removeprefix(margin)}\n" for it in iter(lines.__next__, margin + "...")
            )
            yield statement.strip().removesuffix(";"), "---\n" + answer
            statement = ""
        elif command := re.search(
            rf"cmd\(.((set connection|restart server {servers.current[0]}\b).*).\)", line
        ):
            yield command[1], None
        elif line.strip() not in ("", "|") and not line.lstrip().startswith("--"):
            statement += line[:-1] + " " if line.endswith("\\") else line + "\n"


def differences(result: str, servers: Servers) -> Iterator[str]:
    servers.obey("create server default with script='replication/master.lua'")
    servers.obey("start server default")
    for statement, expected in statements(result, servers):
        if expected is None:
            servers.obey(statement)
            continue
        try:
            answer = [servers.named[name].console().run(statement) for name in servers.current][-1]
        except OSError as error:
            yield f"{statement}\n{error!r}"
            return
        for pattern, replacement in servers.filters:
            answer = re.sub(pattern, replacement, answer)
        if yaml.load(answer, yaml.BaseLoader) != yaml.load(expected, yaml.BaseLoader):
            yield f"{statement}\nExpected: {expected}Got: {answer}"


def run(program: str, checkout: Path, test: str) -> bool:
    servers = Servers(program, checkout, Path(tempfile.mkdtemp()))

    class Commands(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            command = self.rfile.readline().decode().strip()
            try:
                answer = servers.obey(command)
            except (OSError, KeyError, ValueError) as error:
                answer = yaml.dump([{"error": f"{command}: {error!r}"}])
            self.wfile.write(answer.encode())

    result = (checkout / f"test/replication/{test}.result").read_text(errors="replace")
    with socketserver.ThreadingUnixStreamServer(
        str(servers.folder / "runner"), Commands
    ) as listener:
        threading.Thread(target=listener.serve_forever).start()
        try:
            found = [
                it
                for _, it in zip(range(MAX_DIFFERENCES), differences(result, servers), strict=False)
            ]
        finally:
            listener.shutdown()
            servers.kill_all()
    print(
        "\n".join([f"FAILED {test} in {servers.folder}", *found]) if found else f"ok {test}",
        flush=True,
    )
    if not found:
        shutil.rmtree(servers.folder)
    return not found


def listed(program: str) -> set[str]:
    """Gives the tests that are known to fail."""
    version = subprocess.run([program, "--version"], capture_output=True, text=True, check=True)
    section = DIFFERENCES.read_text().split("## Tarantool's replication tests")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return set(re.findall(r"`(.*?)`", " ".join(cells))) if "lycosa" in version.stdout else set()


def main(program: str, checkout: str, *named: str) -> int:
    root = Path(checkout).resolve()
    tests = named or [
        file.name.removesuffix(".test.lua")
        for file in sorted(root.glob("test/replication/*.test.lua"))
        if not re.search(r"error.injection|errinj", file.read_text(errors="replace"), re.IGNORECASE)
        or file.name == HARMLESS_INJECTION
    ]
    with ThreadPoolExecutor(TESTS_AT_ONCE) as pool:
        outcomes = pool.map(lambda test: run(program, root, test), tests)
        failed = {test for test, has_passed in zip(tests, outcomes, strict=True) if not has_passed}
    print(f"{len(tests) - len(failed)} of {len(tests)} passed")
    surprises = failed ^ listed(program).intersection(tests)
    for test in sorted(surprises):
        print(
            test, "has failed, and is not listed" if test in failed else "is listed, and has passed"
        )
    return 0 if tests and not surprises else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 2 else __doc__)
