"""Postgres, Flightdeck and gateways of one build, in a temporary directory and on one shifted clock."""

import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path

from benchmark.processes import reserve_port, wait_for
from deploy.machine import answers, variables

from .admin import Admin
from .clock import Clock
from .postgres import Postgres
from .process import Process

GATEWAY = "gateway-1"
PUBLIC_URL = "http://arrestor.example.com"


class Site:
    """A directory and a clock for servers, which are all stopped when the site ends."""

    def __init__(self, binary: Path, start: datetime, cleanup: ExitStack) -> None:
        self.binary = binary
        self.cleanup = cleanup
        self.directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        # Under root, Postgres runs as another user.
        self.directory.chmod(0o755)
        self.clock = Clock(start, self.directory)

    def process(self, name: str) -> Process:
        return Process(name, self.directory, self.clock, self.cleanup)


@contextmanager
def new_site(binary: Path, start: datetime) -> Iterator[Site]:
    with ExitStack() as cleanup:
        yield Site(binary, start, cleanup)


class Deployment:
    """Only Postgres runs at first."""

    def __init__(self, site: Site, secrets: str, config: str) -> None:
        """`secrets` is what `arrestor keygen` prints, and `config` holds the install-wide settings."""
        self.site = site
        self.secrets = variables(secrets)
        self.config_file = site.directory / "config.json"
        self.config_file.write_text(config)
        self.gateway_directory = site.directory / GATEWAY

        self.postgres = Postgres(site.process("postgres"), site.directory / "postgres")
        self._internal_port = reserve_port(site.cleanup)
        self.flightdeck = site.process("flightdeck")
        self.gateway = site.process(GATEWAY)
        self.admin = Admin(self.flightdeck.url, self.secrets["ARRESTOR_OWNER_TOKEN"])

    def start_flightdeck(self) -> None:
        flags = [
            f"--listen={self.flightdeck.port}",
            f"--internal-listen={self._internal_port}",
            f"--database-url={self.postgres.url}",
            f"--config={self.config_file}",
            f"--public-url={PUBLIC_URL}",
        ]
        self.flightdeck.start(self.site.binary, "flightdeck", *flags, variables=self.secrets)
        wait_until_ready(self.flightdeck)

    def start_gateway(self) -> None:
        """Stopping it is a crash, which leaves its spool unshipped."""
        self.launch_gateway(self.gateway, GATEWAY, signal.SIGKILL)
        wait_until_ready(self.gateway)

    def launch_gateway(self, process: Process, name: str, stop: signal.Signals) -> None:
        """Does not wait for it to be ready."""
        flags = [
            f"--listen={process.port}",
            f"--flightdeck=http://127.0.0.1:{self._internal_port}",
            f"--data-dir={self.site.directory / name}",
            f"--name={name}",
        ]
        process.start(self.site.binary, "gateway", *flags, variables=self.secrets, stop=stop)


def wait_until_ready(server: Process) -> None:
    def is_ready() -> bool:
        server.require_listening()
        return answers(f"{server.url}/readyz")

    wait_for(f"{server.url} to be ready", is_ready)


def wait_until_shipped(gateway: Process) -> None:
    wait_for("the spool to be shipped", lambda: gateway.metric("arrestor_spool_bytes") == 0)
