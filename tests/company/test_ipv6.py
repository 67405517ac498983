"""Fleets that use only IPv6, and listeners that take both families."""

import json
import secrets
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack

import pytest
import yaml
from compatibility.agent import Agent
from deploy.fleet import PATIENT_SETTINGS, Fleet
from deploy.machine import ARRESTOR, REDIS, REPO, Machine, answers, new_machine, run, variables

from .certificates import Authority

LOOPBACK = "[::1]"
EVERY_ADDRESS = "[::]"
BOTH_LOOPBACKS = ("127.0.0.1", LOOPBACK)


def has_ipv6_loopback() -> bool:
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


pytestmark = pytest.mark.skipif(not has_ipv6_loopback(), reason="this machine has no ::1: IPv6 is untested")


def reserve_port_in_both_families(cleanup: ExitStack) -> int:
    """The socket never listens and allows reuse, so a server can take its port, and nobody is given it."""
    holder = cleanup.enter_context(socket.socket(socket.AF_INET6))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    holder.bind(("::", 0))
    return int(holder.getsockname()[1])


class Site:
    """Postgres and the demo upstreams on ::1, for servers whose internal channels use TLS."""

    def __init__(self, machine: Machine, cleanup: ExitStack) -> None:
        self.machine = machine
        self._cleanup = cleanup
        self._database_url = machine.start_postgres("::1", "arrestor", secrets.token_hex(), self.port())
        self._key = secrets.token_hex()

        demo = f"{LOOPBACK}:{self.port()}"
        self._demo_url = f"http://{demo}"
        machine.spawn("demo", ARRESTOR, "demo", f"--listen={demo}")
        machine.wait_for("the demo", lambda: answers(f"{self._demo_url}/healthz"))

        authority = Authority(machine.directory("tls"))
        identity = authority.issue("internal", "::1", "127.0.0.1")
        self._variables = variables(run(ARRESTOR, "keygen")) | {
            "ARRESTOR_TLS_CERT": str(identity.certificate),
            "ARRESTOR_TLS_KEY": str(identity.key),
            "ARRESTOR_TLS_CA": str(authority.certificate),
        }

    def port(self) -> int:
        return reserve_port_in_both_families(self._cleanup)

    def start_flightdeck(self, listen_host: str, internal_port: int) -> int:
        """Returns its public port."""
        config = self.machine.directory("flightdeck") / "config.json"
        config.write_text(json.dumps(PATIENT_SETTINGS))
        flags = [f"--internal-listen={listen_host}:{internal_port}", f"--config={config}"]
        return self._start(
            "flightdeck", "flightdeck", listen_host, f"--database-url={self._database_url}", *flags
        )

    def start_gateway(self, number: int, listen_host: str, *flags: str) -> int:
        """Returns its public port."""
        name = f"gateway-{number}"
        return self._start(name, "gateway", listen_host, f"--name={name}", *flags)

    def _start(self, name: str, command: str, listen_host: str, *flags: str) -> int:
        port = self.port()
        self.machine.spawn(
            name, ARRESTOR, command, f"--listen={listen_host}:{port}", *flags, env=self._variables
        )
        self.machine.wait_for(name, lambda: answers(f"http://{LOOPBACK}:{port}/readyz"))
        return port

    def fleet(self, flightdeck: str, gateways: list[str]) -> Fleet:
        """Takes URLs, and gives the gateways the demo's upstreams."""
        fleet = Fleet(self.machine, flightdeck, gateways, self._variables["ARRESTOR_OWNER_TOKEN"], self._key)
        file = (REPO / "deploy/compose/fleet.yaml").read_text()
        file = file.replace("http://demo:9000", self._demo_url).replace("${DEMO_KEY}", self._key)
        [workspace] = yaml.safe_load(file)["workspaces"]
        fleet.apply(workspace)
        return fleet


@pytest.fixture
def site() -> Iterator[Site]:
    with ExitStack() as cleanup, new_machine(files=()) as machine:
        yield Site(machine, cleanup)


def assert_every_plane_answers(fleet: Fleet, gateway: str) -> None:
    session = secrets.token_hex()
    for answer in fleet.call(gateway, session), fleet.chat(gateway, session), fleet.hop(gateway, session):
        assert answer.status_code == 200, answer.text
        assert "error" not in answer.json()


def test_a_raft_cluster_runs_wholly_on_ipv6(site: Site) -> None:
    internal_port = site.port()
    flightdeck = site.start_flightdeck(LOOPBACK, internal_port)
    peers = [f"{LOOPBACK}:{site.port()}" for _ in range(3)]
    flags = [f"--flightdeck=https://{LOOPBACK}:{internal_port}", f"--cluster-peers={','.join(peers)}"]
    gateways = [
        site.start_gateway(number, LOOPBACK, f"--cluster-listen={peer}", *flags)
        for number, peer in enumerate(peers)
    ]
    fleet = site.fleet(f"http://{LOOPBACK}:{flightdeck}", [f"http://{LOOPBACK}:{port}" for port in gateways])

    fleet.wait_for_raft()
    assert_every_plane_answers(fleet, fleet.gateways[0])
    fleet.assert_shared_history()
    fleet.assert_kill_is_enforced()


def test_gateways_share_through_a_redis_on_ipv6(site: Site) -> None:
    redis_port, internal_port = site.port(), site.port()
    site.machine.spawn("redis", REDIS, "--bind", "::1", "--port", redis_port, "--save", "")
    flightdeck = site.start_flightdeck(LOOPBACK, internal_port)
    flags = [
        f"--flightdeck=https://{LOOPBACK}:{internal_port}",
        f"--redis-url=redis://{LOOPBACK}:{redis_port}",
    ]
    gateways = [site.start_gateway(number, LOOPBACK, *flags) for number in range(2)]
    fleet = site.fleet(f"http://{LOOPBACK}:{flightdeck}", [f"http://{LOOPBACK}:{port}" for port in gateways])

    site.machine.wait_for("Redis", lambda: fleet.roles() == ["redis", "redis"])
    fleet.assert_shared_history()


def test_servers_on_every_address_take_both_families(site: Site) -> None:
    internal_port = site.port()
    flightdeck = site.start_flightdeck(EVERY_ADDRESS, internal_port)
    cluster_ports = [site.port() for _ in range(3)]
    gateways = []
    # Each knows only the first, so the others' addresses must be learnt from their connections.
    for number, host in enumerate([LOOPBACK, *BOTH_LOOPBACKS]):
        flags = [
            f"--flightdeck=https://{host}:{internal_port}",
            f"--cluster-listen={EVERY_ADDRESS}:{cluster_ports[number]}",
            f"--cluster-peers={host}:{cluster_ports[0]}",
        ]
        gateways.append(site.start_gateway(number, EVERY_ADDRESS, *flags))
    fleet = site.fleet(f"http://127.0.0.1:{flightdeck}", [f"http://{LOOPBACK}:{port}" for port in gateways])

    fleet.wait_for_raft()
    fleet.assert_shared_history()
    for host in BOTH_LOOPBACKS:
        assert answers(f"http://{host}:{flightdeck}/readyz")
        assert_every_plane_answers(fleet, f"http://{host}:{gateways[0]}")


def test_a_bridge_on_every_address_takes_both_families() -> None:
    token = secrets.token_hex()
    server = [sys.executable, REPO / "tests/deploy/stdio_server.py"]
    with ExitStack() as cleanup, new_machine(files=()) as machine:
        port = reserve_port_in_both_families(cleanup)
        flags = [f"--listen={EVERY_ADDRESS}:{port}", f"--token={token}"]
        machine.spawn("bridge", ARRESTOR, "bridge", *flags, "--", *server)
        machine.wait_for("the bridge", lambda: answers(f"http://{LOOPBACK}:{port}/healthz"))
        for host in BOTH_LOOPBACKS:
            assert Agent(f"http://{host}:{port}", token).initialize("/mcp")
