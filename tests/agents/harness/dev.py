"""The one `arrestor dev` that all the tests share."""

import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmark.processes import require, reserve_port, serve, wait_for
from compatibility.admin import Admin
from deploy.machine import ARRESTOR, http, variables


@dataclass(frozen=True)
class Dev:
    gateway_port: int
    admin: Admin

    @property
    def gateway_url(self) -> str:
        return f"http://127.0.0.1:{self.gateway_port}"

    def has_shipped_all_events(self) -> bool:
        return "arrestor_spool_bytes 0" in http.get(f"{self.gateway_url}/metrics").text.splitlines()


@contextmanager
def start_dev() -> Iterator[Dev]:
    with ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        # Under root, Postgres runs as another user.
        directory.chmod(0o755)
        log = directory / "dev.log"
        gateway, flightdeck = reserve_port(cleanup), reserve_port(cleanup)
        flags = [f"--listen={gateway}", f"--flightdeck-listen={flightdeck}", "--data-dir=dev"]
        server = cleanup.enter_context(
            serve(ARRESTOR, "dev", *flags, port=gateway, log=log, stop=signal.SIGTERM)
        )

        def is_ready() -> bool:
            require(server.exit_status() is None, f"`arrestor dev` has ended:\n{log.read_text()}")
            return "\nReady.\n" in log.read_text()

        wait_for("`arrestor dev` to be ready", is_ready)
        token = variables((directory / "dev/secrets.env").read_text())["ARRESTOR_OWNER_TOKEN"]
        yield Dev(gateway, Admin(f"http://127.0.0.1:{flightdeck}", token))
