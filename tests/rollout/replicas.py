"""A Flightdeck or a gateway, which keeps its ports and its files when its binary is replaced."""

import filecmp
import os
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from benchmark.client import ask
from benchmark.processes import Server, require, reserve_port, serve, wait_for

from .history import NEVER, Process


@dataclass(frozen=True)
class Build:
    name: str
    binary: str

    def is_the_release(self) -> bool:
        return filecmp.cmp(self.binary, RELEASED.binary, shallow=False)


RELEASED = Build("released", os.environ["ARRESTOR_RELEASED_BIN"])
PRESENT = Build("present", os.environ["ARRESTOR_BIN"])

# docs/running.md allows a gateway 20 s for calls, 4 s to leave the cluster and 5 s to ship.
SECONDS_TO_STOP = 30


class Replica:
    def __init__(
        self, name: str, arguments: Sequence[str], keys: Mapping[str, str], home: Path, cleanup: ExitStack
    ) -> None:
        self.name = name
        self.server = Server(pid=0, port=reserve_port(cleanup))
        self.processes: list[Process] = []
        self._arguments = [*arguments, f"--listen=127.0.0.1:{self.server.port}"]
        self._keys = keys
        self._home = home
        self._running = cleanup.enter_context(ExitStack())

    @property
    def is_running(self) -> bool:
        return bool(self.processes) and self.processes[-1].stopped_at == NEVER

    def is_ready(self) -> bool:
        try:
            return ask(self.server, "/readyz")[0] == 200
        except (ConnectionError, HTTPException):
            return False

    def start(self, build: Build) -> None:
        """Returns once it is ready."""
        log = self._home / f"{self.name}.{len(self.processes) + 1}.{build.name}.log"
        # Noted first, because the balancer may find it ready before this thread does.
        self.processes.append(Process(self.name, build.name, started_at=time.monotonic()))
        serving = serve(build.binary, *self._arguments, port=self.server.port, log=log, variables=self._keys)
        self.server = self._running.enter_context(serving)
        wait_for(f"{self.name} to be ready", self.is_ready)

    def begin_stop(self) -> None:
        """Returns once it takes no more requests. It may still be answering some."""
        self.processes[-1].stopped_at = time.monotonic()
        os.kill(self.server.pid, signal.SIGTERM)
        wait_for(f"{self.name} to turn unready", lambda: not self.is_ready())

    def await_exit(self) -> None:
        wait_for(f"{self.name} to exit", lambda: self.server.exit_status() is not None, SECONDS_TO_STOP)
        status = self.server.exit_status()
        require(status == 0, f"{self.name} ended with the status or signal {status}")
        self._running.close()
