"""The servers of one test, and the commands with which the test controls them."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

START_SECONDS = 15
ANSWER_SECONDS = 45
END = "$END$"
LUA = Path(__file__).resolve().parents[2] / "lua"


class Console:
    """A connection to a server's text console."""

    def __init__(self, path: Path) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(ANSWER_SECONDS)
        self.socket.connect(str(path))
        self.lines = self.socket.makefile(errors="replace")
        self.lines.read(128)
        self.send(f"require('console').delimiter('{END}')")

    def send(self, text: str) -> str:
        self.socket.sendall(f"{text}\n".encode())
        answer = ""
        while not answer.endswith("\n...\n"):
            line = self.lines.readline()
            if not line:
                raise ConnectionError("the server has closed its console")
            answer += line
        return answer

    def run(self, statement: str) -> str:
        return self.send(statement + END)

    def close(self) -> None:
        self.lines.close()
        self.socket.close()


@dataclass
class Server:
    folder: Path
    script: Path
    master: "Server | None"
    process: "subprocess.Popen[bytes] | None" = None
    session: Console | None = None

    def file(self, suffix: str = "") -> Path:
        """Tests expect a server's files under its script's name."""
        return self.folder / (self.script.stem + suffix)

    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def start(self, program: str, args: str, environment: dict[str, str]) -> None:
        self.session = None
        self.file().mkdir(exist_ok=True)
        self.file(".admin").unlink(missing_ok=True)
        own = {
            "ADMIN": self.file(".admin"),
            "LISTEN": self.file(".iproto"),
            "TT_LOG": self.file(".log"),
            **dict.fromkeys(["TT_WAL_DIR", "TT_MEMTX_DIR", "TT_VINYL_DIR"], self.file()),
            **({"MASTER": self.master.file(".iproto")} if self.master else {}),
        }
        script = self.file(".lua")
        script.write_text(f"{self.script.read_text()}\nrawset(_G, 'has_loaded', true)\n")
        with self.file(".log").open("a") as log:
            print("-- started --", file=log, flush=True)
            self.process = subprocess.Popen(
                [program, script.name, *args.split()],
                cwd=self.folder,
                env=environment | {name: str(value) for name, value in own.items()},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def connect(self) -> Console:
        deadline = time.monotonic() + START_SECONDS
        while self.is_running() and time.monotonic() < deadline:
            try:
                return Console(self.file(".admin"))
            except (FileNotFoundError, ConnectionError):
                time.sleep(0.01)
        raise ConnectionError(f"{self.script.stem} has no console")

    def console(self) -> Console:
        """Gives the connection on which the test's statements run."""
        if not self.session:
            self.session = self.connect()
            self.session.run("test_run = require('test_run').new()")
        return self.session

    def evaluate(self, statement: str) -> str:
        console = self.connect()
        try:
            return console.run(statement)
        finally:
            console.close()

    def has_loaded(self) -> bool:
        """Waits until the script has run to its end, or the server is a standby or has ended."""
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            try:
                if "true" in self.evaluate(
                    "rawget(_G, 'has_loaded') or box.info.status == 'hot_standby'"
                ):
                    return True
            except ConnectionError:
                return False
            time.sleep(0.01)
        return False

    def stop(self) -> None:
        if self.process:
            self.process.terminate()
            try:
                self.process.wait(START_SECONDS)
            except subprocess.TimeoutExpired:
                self.process.kill()
                raise

    def clean_up(self) -> None:
        shutil.rmtree(self.file(), ignore_errors=True)


@dataclass
class Servers:
    program: str
    checkout: Path
    folder: Path
    named: dict[str, Server] = field(default_factory=dict)
    current: list[str] = field(default_factory=lambda: ["default"])
    filters: list[tuple[str, str]] = field(default_factory=list)

    def environment(self) -> dict[str, str]:
        modules = [LUA, self.checkout / "test/replication/lua"]
        return os.environ | {
            "LUA_PATH": "".join(f"{folder}/?.lua;" for folder in modules) + ";",
            # The tests count on box.cfg to wait for its peers.
            "TT_REPLICATION_SYNC_TIMEOUT": "10",
            "TARANTOOL_SRC_DIR": str(self.checkout),
            "TEST_RUN_SOCKET": str(self.folder / "runner"),
        }

    def obey(self, command: str) -> str:
        """Carries out a command of `test_run:cmd`, and gives its result as YAML."""
        if command.startswith("evaluate "):
            _, name, statement = command.split(" ", 2)
            return self.named[name].evaluate(statement)
        match (
            shlex.split(command) if command.startswith(("eval", "set", "push")) else command.split()
        ):
            case ["eval", name, statement]:
                return self.named[name].evaluate(statement)
            case ["log", name]:
                return str(self.named[name].file(".log"))
            case ["switch", name]:
                self.current = [name]
            case ["set", "connection", *names]:
                self.current = [name.rstrip(",") for name in names]
            case ["set", "variable", variable, "to", source]:
                name, kind = source.split(".")
                server = self.named[name]
                owner = server.master if kind == "master" and server.master else server
                self.named[self.current[0]].evaluate(f"{variable} = '{owner.file('.iproto')}'")
            case ["push", "filter", pattern, "to", replacement]:
                self.filters.append((pattern, replacement))
            case ["clear", "filter"]:
                self.filters.clear()
            case ["setopt", "delimiter", _]:
                # The file of results shows where each statement ends.
                pass
            case [verb, "server", name, *_]:
                pairs = re.findall(
                    r"""(\w+)\s*[= ]\s*(?:'([^']*)'|"([^"]*)"|(\w+))""",
                    command.partition(" with")[2],
                )
                return self.control(verb, name, {key: "".join(value) for key, *value in pairs})
            case _:
                raise ValueError(f"unknown command: {command}")
        return "true"

    def control(self, verb: str, name: str, options: dict[str, str]) -> str:
        if verb == "create":
            master = self.named.get(options.get("rpl_master", ""))
            self.named[name] = Server(
                self.folder, self.checkout / "test" / options["script"], master
            )
            return "true"
        server = self.named[name]
        if verb == "restart":
            self.current = [name]
        if verb in ("stop", "restart", "delete"):
            server.stop()
        if verb in ("cleanup", "delete", "deploy") or "cleanup" in options:
            server.clean_up()
        if verb in ("start", "restart") and not server.is_running():
            server.start(self.program, options.get("args", ""), self.environment())
            if "False" not in (options.get("wait"), options.get("wait_load")):
                return str(server.has_loaded()).lower()
        return "true"

    def kill_all(self) -> None:
        for server in self.named.values():
            if server.process:
                server.process.kill()
                server.process.wait()
