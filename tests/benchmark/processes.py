"""Starts, watches and ends processes."""

import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

# The caller's own deployment and proxies must stay out of the benchmark.
ENVIRONMENT = {k: v for k, v in os.environ.items() if not re.match("ARRESTOR_|PG|.*_proxy$", k, re.I)}


class Failure(Exception):
    """The run would not measure what it claims to."""


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise Failure(problem)


def wait_for(what: str, is_done: Callable[[], bool], seconds: float = 60, pause: float = 0.02) -> None:
    deadline = time.monotonic() + seconds
    while not is_done():
        require(time.monotonic() < deadline, f"waited {seconds} s for {what}")
        time.sleep(pause)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def run(*command: object, user: int | None = None, check: bool = True) -> str:
    ended = subprocess.run(
        [str(word) for word in command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd="/",
        env=ENVIRONMENT,
        user=user,
        group=user,
    )
    require(not check or ended.returncode == 0, f"{command[0]} failed: {ended.stdout}")
    return ended.stdout.strip()


def memory_mb(pid: int, field: str) -> float:
    """`field` is VmRSS for the resident size now, or VmHWM for its peak."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024 / 1e6


@dataclass(frozen=True)
class Server:
    pid: int
    port: int

    def cpu_seconds(self) -> float:
        """User and system time, with that of its children, living or ended."""
        ticks = 0
        for stat in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                fields = (stat / "stat").read_text().rpartition(")")[2].split()
                if self.pid in (int(stat.name), int(fields[1])):
                    ticks += sum(map(int, fields[11:15]))
        return ticks / os.sysconf("SC_CLK_TCK")


@contextmanager
def serve(
    *command: object,
    port: int,
    log: Path,
    stop: signal.Signals = signal.SIGKILL,
    variables: Mapping[str, str] | None = None,
    user: int | None = None,
) -> Iterator[Server]:
    def is_listening() -> bool:
        require(process.poll() is None, f"{command[0]} ended at its start")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with log.open("w") as output:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=log.parent,
            env={**ENVIRONMENT, **(variables or {})},
            user=user,
            group=user,
            # Ctrl-C then reaches only the benchmark, which ends the servers in order.
            start_new_session=True,
        )
    try:
        wait_for(f"{command[0]} to listen", is_listening)
        yield Server(process.pid, port)
    finally:
        process.send_signal(stop)
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
