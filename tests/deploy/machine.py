"""Runs what would be containers as processes, each on a loopback address of its own.

A container is never given a path into the clone. The clone may lie under one of the container's mounts,
such as /tmp, and its path may have a space. `Machine.install` gives a file a path that is safe from both.
"""

import os
import random
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx

REPO = Path(__file__).resolve().parents[2]
TOOLS = REPO / "target/tools"
ARRESTOR = Path(os.environ.get("ARRESTOR_BIN", REPO / "target/debug/arrestor")).resolve()
PROMTOOL = TOOLS / "prometheus/bin/promtool"
NSS_WRAPPER = TOOLS / "nss-wrapper/lib/libnss_wrapper.so"
REDIS = TOOLS / "redis/bin/redis-server"
# What the containers of the chart and of Compose need beside `arrestor`.
IMAGE_FILES = (TOOLS / "compose/sbin/nginx", TOOLS / "prometheus/bin/prometheus", REDIS, NSS_WRAPPER)
# Where every container finds the files of `Machine.install`.
INSTALLED = "/usr/local/bin"
# Containers have no IPv6 address, so one that no machine has stands for Redis's `::*`.
ABSENT_IPV6_ADDRESS = "2001:db8::1"
# Postgres refuses to run as root.
POSTGRES_USER = 65534 if os.geteuid() == 0 else None

http = httpx.Client(trust_env=False, timeout=30)


def attempt(
    *command: object, env: Mapping[str, str] | None = None, stdin: str = "", user: int | None = None
) -> subprocess.CompletedProcess[str]:
    """Nothing is inherited but PATH, which keeps the caller's own clusters and deployments out."""
    return subprocess.run(
        [str(word) for word in command],
        input=stdin,
        capture_output=True,
        text=True,
        cwd="/",
        env={"PATH": os.environ["PATH"], **(env or {})},
        user=user,
        group=user,
        timeout=120,
    )


def run(
    *command: object, env: Mapping[str, str] | None = None, stdin: str = "", user: int | None = None
) -> str:
    ended = attempt(*command, env=env, stdin=stdin, user=user)
    assert ended.returncode == 0, f"{command[0]} failed:\n{ended.stdout}{ended.stderr}"
    return ended.stdout


def variables(lines: str) -> dict[str, str]:
    return dict(line.split("=", 1) for line in lines.splitlines())


def answers(url: str, client: httpx.Client = http) -> bool:
    try:
        return client.get(url).is_success
    except httpx.TransportError:
        return False


def listens(address: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


@dataclass
class Container:
    name: str
    address: str
    command: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    mounts: dict[str, Path] = field(default_factory=dict)

    def translate(self, text: str) -> str:
        """Puts this machine's paths for the container's, and its own address for every interface."""
        stand_ins = {path: str(real) for path, real in self.mounts.items()}
        stand_ins |= {"0.0.0.0": self.address, "[::]": self.address, "::*": ABSENT_IPV6_ADDRESS}
        pattern = "|".join(map(re.escape, sorted(stand_ins, key=len, reverse=True)))
        return re.sub(rf"(?<![\w./])({pattern})(?![\w-])", lambda found: stand_ins[found[0]], text)


class Machine:
    def __init__(self, directory: Path, cleanup: ExitStack) -> None:
        self._directory, self._cleanup = directory, cleanup
        subnet = f"127.{random.randrange(1, 255)}.{random.randrange(256)}"
        self._addresses = (f"{subnet}.{host}" for host in range(1, 255))
        self._servers: dict[str, subprocess.Popen[bytes]] = {}
        self._hosts = directory / "hosts"
        self._hosts.touch()
        self.programs = self.directory("bin")
        self.install(ARRESTOR, "arrestor")

    def install(self, file: Path, name: str) -> str:
        """Adds a file to every container, as an image would. Returns its path in a container."""
        assert file.exists(), f"{file} is missing; run the tests with tests/run"
        (self.programs / name).symlink_to(file)
        return f"{INSTALLED}/{name}"

    def directory(self, name: str) -> Path:
        path = self._directory / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def address(self, *ports: int) -> str:
        """A new address. Binding shows that no server of someone else's has these ports on all of them."""
        address = next(self._addresses)
        for port in ports:
            socket.create_server((address, port)).close()
        return address

    def name(self, address: str, *names: str) -> None:
        with self._hosts.open("a") as hosts:
            print(address, *names, file=hosts)

    def _prepare(self, container: Container) -> tuple[list[str], dict[str, str]]:
        return [container.translate(word) for word in container.command], {
            "PATH": f"{self.programs}:{os.environ['PATH']}",
            # The loader splits this variable at spaces, and has no way to quote one.
            "LD_PRELOAD": str(self.programs / "libnss_wrapper.so"),
            "NSS_WRAPPER_HOSTS": str(self._hosts),
            **{name: container.translate(value) for name, value in container.env.items()},
        }

    def complete(self, container: Container) -> str:
        command, env = self._prepare(container)
        return run(*command, env=env)

    def start(self, container: Container) -> None:
        command, env = self._prepare(container)
        self.spawn(container.name, *command, env=env)

    def spawn(
        self, name: str, *command: object, env: Mapping[str, str] | None = None, user: int | None = None
    ) -> None:
        with (self._directory / f"{name}.log").open("a") as log:
            self._servers[name] = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.directory(name) if user is None else "/",
                env=env or {},
                user=user,
                group=user,
                start_new_session=True,
            )
        self._cleanup.callback(self.stop, name)

    def stop(self, name: str) -> None:
        """Kills the server and its children."""
        if server := self._servers.pop(name, None):
            if name == "postgres":
                # Its children are in groups of their own, and its shared memory would outlive a kill.
                server.send_signal(signal.SIGQUIT)
                server.wait()
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()

    def log(self, name: str) -> str:
        return (self._directory / f"{name}.log").read_text(errors="replace")[-3000:]

    def wait_for(self, what: str, is_done: Callable[[], object]) -> None:
        deadline = time.monotonic() + 90
        while not is_done():
            for name, server in self._servers.items():
                assert server.poll() is None, f"{name} ended:\n{self.log(name)}"
            if time.monotonic() > deadline:
                logs = "".join(f"\n--- {name}\n{self.log(name)}" for name in self._servers)
                raise TimeoutError(f"waited in vain for {what}{logs}")
            time.sleep(0.1)

    def start_postgres(self, address: str, user: str, password: str, port: int = 5432) -> str:
        """Does what the postgres image does at its first start, and returns the database's URL."""
        programs = Path(os.environ["PG_BIN"])
        # Root's own temporary folder may be closed to the user that runs Postgres.
        parent = "/tmp" if POSTGRES_USER else None
        directory = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(dir=parent)))
        (directory / "password").write_text(password)
        if POSTGRES_USER:
            for path in directory, directory / "password":
                os.chown(path, POSTGRES_USER, POSTGRES_USER)
        data = ["-D", directory / "data"]
        flags = ["--no-sync", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--username", user]
        run(programs / "initdb", *data, *flags, "--pwfile", directory / "password", user=POSTGRES_USER)
        create = f"CREATE DATABASE {user}"
        run(programs / "postgres", "--single", "-F", *data, "postgres", stdin=create, user=POSTGRES_USER)
        where = ["-h", address, "-p", port]
        self.spawn("postgres", programs / "postgres", *data, "-F", *where, "-k", "", user=POSTGRES_USER)
        self.wait_for("Postgres", lambda: attempt(programs / "pg_isready", *where).returncode == 0)
        host = f"[{address}]" if ":" in address else address
        return f"postgres://{user}:{password}@{host}:{port}/{user}"


def plain_temporary_folder() -> str:
    """A folder whose path needs no quotes, since mounts are written into scripts and nginx's settings."""
    preferred = tempfile.gettempdir()
    return preferred if re.fullmatch(r"[\w./-]+", preferred) else "/tmp"


@contextmanager
def new_machine(files: Iterable[Path] = IMAGE_FILES) -> Iterator[Machine]:
    with ExitStack() as cleanup:
        directory = cleanup.enter_context(tempfile.TemporaryDirectory(dir=plain_temporary_folder()))
        machine = Machine(Path(directory), cleanup)
        for file in files:
            machine.install(file, file.name)
        yield machine
