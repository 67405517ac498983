"""Starts, watches and ends processes."""

import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

# The caller's own deployment and proxies must stay out of the benchmark.
FOREIGN = re.compile("ARRESTOR_|PG|LITELLM_|OPENAI_|OTEL_|REDIS_|DATABASE_|.*_proxy$", re.I)
ENVIRONMENT = {name: value for name, value in os.environ.items() if not FOREIGN.match(name)}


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


def reserve_port(cleanup: ExitStack) -> int:
    """A port that stays bound, so that no other program is given it while its server is down.

    The server can still listen there, because this socket does not, and both allow reuse.
    """
    holder = cleanup.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return int(holder.getsockname()[1])


def run(
    *command: object, user: int | None = None, check: bool = True, variables: Mapping[str, str] | None = None
) -> str:
    ended = subprocess.run(
        [str(word) for word in command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd="/",
        env={**ENVIRONMENT, **(variables or {})},
        user=user,
        group=user,
    )
    require(not check or ended.returncode == 0, f"{command[0]} failed: {ended.stdout}")
    return ended.stdout.strip()


def memory_mb(pid: int, field: str) -> float:
    """`field` is VmRSS for the resident size now, or VmHWM for its peak."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def cpu_clock(pid: int) -> int:
    """Linux's `clock_getcpuclockid`, which Python lacks. The 10 ms ticks of /proc would hide a quiet pod."""
    return ~pid << 3 | 2


@dataclass(frozen=True)
class Server:
    pid: int
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def exit_status(self) -> int | None:
        """Its status or signal, or None while it runs."""
        # WNOWAIT leaves the process for `serve` to collect.
        ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return ended.si_status if ended else None

    def cpu_seconds(self) -> float:
        """User and system time, with that of its children, living or ended."""
        seconds = 0.0
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                pid, fields = int(process.name), (process / "stat").read_text().rpartition(")")[2].split()
                if self.pid in (pid, int(fields[1])):
                    ended_children = sum(map(int, fields[13:15])) / os.sysconf("SC_CLK_TCK")
                    seconds += time.clock_gettime(cpu_clock(pid)) + ended_children
        return seconds

    def settle(self, seconds: int) -> None:
        """Waits until it is nearly idle, or gives up after `seconds`."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            before = self.cpu_seconds()
            time.sleep(0.2)
            if self.cpu_seconds() - before < 0.025:
                return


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
