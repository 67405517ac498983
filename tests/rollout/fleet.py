"""Postgres, two Flightdecks and three gateways, and the way to their admin API."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmark.client import administer, ask
from benchmark.processes import require, reserve_port, run, wait_for
from benchmark.stores import database_url, psql, start_postgres, start_redis

from .balancer import Balancer
from .replicas import RELEASED, Replica
from .workspaces import INSTALL_SETTINGS, fleet_file

FLIGHTDECKS = 2
GATEWAYS = 3


class Fleet:
    def __init__(self, home: Path, cleanup: ExitStack, uses_redis: bool) -> None:
        self._home = home
        self._cleanup = cleanup
        self.keys = dict(line.split("=", 1) for line in run(RELEASED.binary, "keygen").splitlines())
        internal_addresses = self._new_addresses(FLIGHTDECKS)
        self.flightdecks = self._new_flightdecks(internal_addresses)
        self.gateways = self._new_gateways(internal_addresses, uses_redis)
        self.flightdeck_balancer = Balancer(self.flightdecks)
        self.gateway_balancer = Balancer(self.gateways)

    def _new_addresses(self, count: int) -> list[str]:
        return [f"127.0.0.1:{reserve_port(self._cleanup)}" for _ in range(count)]

    def _new_directory(self, name: str) -> Path:
        directory = self._home / name
        directory.mkdir()
        return directory

    def _new_flightdecks(self, internal_addresses: list[str]) -> list[Replica]:
        postgres = self._cleanup.enter_context(start_postgres(self._new_directory("postgres")))
        self._psql = psql(postgres)
        settings = self._home / "settings.json"
        settings.write_text(json.dumps(INSTALL_SETTINGS))
        flightdecks = []
        for number, address in enumerate(internal_addresses, 1):
            arguments = [
                "flightdeck",
                f"--internal-listen={address}",
                f"--database-url={database_url(postgres, 'postgres')}",
                f"--config={settings}",
            ]
            flightdecks.append(self._new_replica(f"flightdeck-{number}", arguments))
        return flightdecks

    def _new_gateways(self, internal_addresses: list[str], uses_redis: bool) -> list[Replica]:
        urls = [f"http://{address}" for address in internal_addresses]
        gateways = []
        for number, sharing in enumerate(self._sharing_flags(uses_redis), 1):
            name = f"gateway-{number}"
            arguments = [
                "gateway",
                f"--name={name}",
                f"--data-dir={self._home / name}",
                f"--flightdeck={','.join(urls)}",
                *sharing,
            ]
            gateways.append(self._new_replica(name, arguments))
            # The next gateway prefers the other Flightdeck, so that both are used.
            urls.reverse()
        return gateways

    def _sharing_flags(self, uses_redis: bool) -> list[list[str]]:
        """The flags with which each gateway shares its state."""
        if uses_redis:
            redis = self._cleanup.enter_context(start_redis(self._new_directory("redis")))
            return [[f"--redis-url=redis://127.0.0.1:{redis.port}/0"]] * GATEWAYS
        peers = self._new_addresses(GATEWAYS)
        return [[f"--cluster-listen={own}", f"--cluster-peers={','.join(peers)}"] for own in peers]

    def _new_replica(self, name: str, arguments: list[str]) -> Replica:
        return Replica(name, arguments, self.keys, self._home, self._cleanup)

    def start_release(self, upstream_url: str) -> None:
        for flightdeck in self.flightdecks:
            flightdeck.start(RELEASED)
        self.administer("config/import", fleet_file(upstream_url))
        for gateway in self.gateways:
            gateway.start(RELEASED)

    def count_blocks(self) -> int:
        """How many blocks the ledger has. The release cannot read them."""
        return int(run(*self._psql, "SELECT count(*) FROM ledger_blocks"))

    def running_flightdecks(self) -> list[Replica]:
        return [flightdeck for flightdeck in self.flightdecks if flightdeck.is_running]

    def running_gateways(self) -> list[Replica]:
        return [gateway for gateway in self.gateways if gateway.is_running]

    def administer(self, path: str, document: object = None, through: Replica | None = None) -> Any:
        """Without a document, it is a GET. Without `through`, the balancer picks the Flightdeck."""
        if through:
            return administer(through.server, self.keys, path, document)
        with self.flightdeck_balancer.pick() as flightdeck:
            return administer(flightdeck.server, self.keys, path, document)

    def download(self, path: str, through: Replica) -> str:
        """The answer as it was sent, for those that are signed."""
        status, text = self._get(path, through)
        require(status == 200, f"{through.name} answered {status} to {path}: {text}")
        return text

    def session(self, workspace: str, session: str) -> dict[str, Any]:
        """Flightdeck's view of a session, which is empty until it has heard of it."""
        with self.flightdeck_balancer.pick() as flightdeck:
            status, text = self._get(f"sessions/{session}?workspace_id={workspace}", flightdeck)
        require(status in (200, 404), f"{flightdeck.name} answered {status} about {session}: {text}")
        return json.loads(text) if status == 200 else {}

    def _get(self, path: str, flightdeck: Replica) -> tuple[int, str]:
        bearer = f"Bearer {self.keys['ARRESTOR_OWNER_TOKEN']}"
        return ask(flightdeck.server, f"/v1/admin/{path}", authorization=bearer)

    def await_current_gateways(self) -> None:
        """Waits until `arrestor fleet` would show every gateway as live, and none as lagging."""

        def are_all_current() -> bool:
            reports = self.administer("fleet")["items"]
            states = [(report["live"], report["listLag"], report["configurationLag"]) for report in reports]
            return states == [(True, 0, 0)] * GATEWAYS

        wait_for("every gateway to be live and up to date", are_all_current, seconds=30, pause=0.1)
