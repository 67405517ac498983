"""A server on a shifted clock, which can be stopped and started again on the same port."""

import os
import signal
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from benchmark.processes import Failure, serve, wait_for
from deploy.machine import http

from .clock import Clock


class Process:
    _pid: int

    def __init__(self, name: str, directory: Path, clock: Clock, cleanup: ExitStack) -> None:
        self._log = directory / f"{name}.log"
        self._clock = clock
        self.port = reserve_port(cleanup)
        self.url = f"http://127.0.0.1:{self.port}"
        self._running = cleanup.enter_context(ExitStack())

    def start(
        self,
        *command: object,
        variables: Mapping[str, str] | None = None,
        stop: signal.Signals = signal.SIGKILL,
        user: int | None = None,
    ) -> None:
        """Returns once it listens. `stop` is the signal that will end it."""
        environment = {**self._clock.variables(), **(variables or {})}
        server = serve(*command, port=self.port, log=self._log, stop=stop, variables=environment, user=user)
        try:
            self._pid = self._running.enter_context(server).pid
        except Failure as failure:
            raise Failure(f"{failure}:\n{self.log()}") from None

    def stop(self) -> None:
        self._running.close()

    def last_words(self) -> str:
        """The whole log of a server that is ending by itself. It closes its port before it says why."""
        wait_for("the server to end", self._has_ended)
        return self.log()

    def _has_ended(self) -> bool:
        # The exit status is left uncollected, for `stop`.
        return os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def log(self) -> str:
        """What it has printed since its last start."""
        return self._log.read_text(errors="replace")

    def metric(self, name: str) -> float:
        """The value of a metric that has no labels."""
        lines = http.get(f"{self.url}/metrics").text.splitlines()
        [value] = [line.split()[1] for line in lines if line.startswith(f"{name} ")]
        return float(value)


def reserve_port(cleanup: ExitStack) -> int:
    """A port that refuses connections until our server listens on it, and that no one else is given."""
    holder = cleanup.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return int(holder.getsockname()[1])
