"""A server on a shifted clock, which can be stopped and started again on the same port."""

import signal
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from benchmark.processes import Failure, Server, reserve_port, serve, wait_for
from deploy.machine import http, listens

from .clock import Clock


class Process:
    _server: Server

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
            self._server = self._running.enter_context(server)
        except Failure as failure:
            raise Failure(f"{failure}:\n{self.log()}") from None

    def stop(self) -> None:
        self._running.close()

    def require_listening(self) -> None:
        """Fails with the server's whole log if it has ended by itself."""
        if listens("127.0.0.1", self.port):
            return
        # It closes its port before it says why.
        wait_for("the server to end", lambda: self._server.exit_status() is not None)
        raise Failure(f"the server has ended:\n{self.log()}")

    def log(self) -> str:
        """What it has printed since its last start."""
        return self._log.read_text(errors="replace")

    def metric(self, name: str) -> float:
        """The value of a metric that has no labels."""
        lines = http.get(f"{self.url}/metrics").text.splitlines()
        [value] = [line.split()[1] for line in lines if line.startswith(f"{name} ")]
        return float(value)
