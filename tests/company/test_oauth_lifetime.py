"""A server that was connected once stays connected: through expiries, restarts and a new master key."""

import itertools
import json
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import httpx
import pytest
from compatibility.agent import HANDSHAKE_REVISION, code, expect, request
from compatibility.postgres import Postgres
from deploy.machine import ARRESTOR, REPO, TOOLS, answers, run, variables
from harness.background import in_background

from .fleet import Fleet, new_fleet, wait_until
from .oauth_provider import SCOPE
from .oauth_server import ProtectedServer, serve_protected
from .oauth_workspace import OPEN_TO_WORKSPACE_ROLES, Workspace, new_workspace, succeeded

PAUSE_BETWEEN_CALLS_SECONDS = 0.03

LookUp = Callable[[str], httpx.Response]


@pytest.fixture(scope="module")
def fleet(postgres: Postgres) -> Iterator[Fleet]:
    with new_fleet(postgres) as fleet:
        fleet.configure(OPEN_TO_WORKSPACE_ROLES)
        for _ in range(2):
            replica = fleet.add_flightdeck()
            replica.stop_signal = signal.SIGTERM
            replica.start()
        fleet.add_gateway().start()
        yield fleet


@pytest.fixture
def server() -> Iterator[ProtectedServer]:
    with serve_protected() as server:
        yield server


@pytest.fixture
def workspace(fleet: Fleet, server: ProtectedServer) -> Iterator[Workspace]:
    with new_workspace(fleet) as workspace:
        yield workspace


def add_and_connect_in_chromium(workspace: Workspace, server: ProtectedServer) -> None:
    setup = {
        "chromium": str(TOOLS / "chromium/bin/chromium"),
        "flightdeck": workspace.admin.url,
        "token": workspace.admin.token,
        "workspace": workspace.id,
        "serverUrl": server.url,
        "screenshots": os.environ.get("SCREENSHOTS"),
    }
    run(TOOLS / "node/bin/node", REPO / "tests/interop/node/connect_oauth.mjs", json.dumps(setup))


def open_transport_session(workspace: Workspace, path: str, tool: str) -> LookUp:
    """Returns a way to look up invoices in MCP's own protocol, all in one transport session."""
    session = workspace.fleet.agent(workspace.key).initialize(path)
    headers = {"Mcp-Session-Id": session, "Mcp-Protocol-Version": HANDSHAKE_REVISION}

    def look_up(invoice_id: str) -> httpx.Response:
        call = request("tools/call", {"name": tool, "arguments": {"invoice_id": invoice_id}})
        return workspace.fleet.agent(workspace.key).mcp(path, call, headers)

    return look_up


@contextmanager
def constant_calls(workspace: Workspace) -> Iterator[dict[str, str]]:
    """Calls by every route, and yields the outcomes so far, by the invoice that each call asked for."""
    routes: dict[str, LookUp] = {
        "rest": workspace.look_up,
        "one-server": open_transport_session(workspace, "/mcp/billing", "lookup_invoice"),
        "all-servers": open_transport_session(workspace, "/mcp", "billing__lookup_invoice"),
    }
    outcomes: dict[str, str] = {}
    is_over = threading.Event()

    def keep_calling(route: str) -> None:
        for number in itertools.count():
            invoice_id = f"{route}-{number}"
            answer = routes[route](invoice_id)
            outcomes[invoice_id] = "ok" if code(answer) == "ok" else answer.text
            if is_over.wait(PAUSE_BETWEEN_CALLS_SECONDS):
                return

    callers = [in_background(keep_calling, route) for route in routes]
    try:
        yield outcomes
    finally:
        is_over.set()
    for finished in callers:
        finished.result()


def wait_for_renewal(server: ProtectedServer) -> None:
    before = server.provider.refreshes
    wait_until("a renewal", lambda: server.provider.refreshes > before)


def test_one_connection_outlasts_expiries_and_restarts(
    fleet: Fleet, workspace: Workspace, server: ProtectedServer
) -> None:
    provider = server.provider
    provider.token_seconds = 3
    add_and_connect_in_chromium(workspace, server)
    expired_before_the_calls = provider.expired_tokens()

    with constant_calls(workspace) as outcomes:
        wait_for_renewal(server)
        # A restart begins a new log.
        assert workspace.places_that_reveal(provider.all_secrets()) == []
        for replica in fleet.flightdecks:
            replica.stop()
            wait_for_renewal(server)
            replica.start()
        wait_for_renewal(server)
        wait_until("three expiries", lambda: provider.expired_tokens() >= expired_before_the_calls + 3)

    assert {invoice: outcome for invoice, outcome in outcomes.items() if outcome != "ok"} == {}
    assert sorted(server.invoices_looked_up) == sorted(outcomes)
    assert provider.reused_refresh_tokens == 0
    assert server.token_endpoint.most_open_requests == 1
    assert len(provider.grants) == 1
    assert workspace.events("UPSTREAM_NEEDS_ATTENTION") == []
    assert workspace.places_that_reveal(provider.all_secrets()) == []


def test_a_stopping_replica_saves_the_renewal_that_it_has_begun(
    fleet: Fleet, workspace: Workspace, server: ProtectedServer
) -> None:
    server.provider.token_seconds = 2
    succeeded(workspace.put_server(server.url, {"type": "oauth"}))
    workspace.connect()
    server.token_endpoint.may_answer.clear()
    wait_until("a renewal to begin", lambda: server.token_endpoint.open_requests)

    # Either replica may be the one that renews.
    stops = [in_background(replica.stop) for replica in fleet.flightdecks]
    ready_urls = [f"{replica.url}/readyz" for replica in fleet.flightdecks]
    wait_until("the replicas to be stopping", lambda: not any(map(answers, ready_urls)))
    server.provider.token_seconds = 3600
    server.token_endpoint.may_answer.set()
    for stop, replica in zip(stops, fleet.flightdecks, strict=True):
        stop.result()
        replica.start()

    server.provider.revoke_access_tokens()
    wait_until(
        "a call to pass", lambda: code(workspace.look_up()) == "ok" or server.provider.reused_refresh_tokens
    )
    assert server.provider.reused_refresh_tokens == 0


def test_connections_outlast_a_rotation_of_the_master_key(
    fleet: Fleet, workspace: Workspace, server: ProtectedServer
) -> None:
    server.provider.add_client("machine", "the-secret-of-a-machine", "client_secret_basic")
    auth = {
        "type": "client-credentials",
        "token-url": server.token_url,
        "client-id": "machine",
        "client-secret": "the-secret-of-a-machine",
        "scopes": [SCOPE],
        "resource": server.url,
    }
    succeeded(
        workspace.attempt_import(
            {"agents": [{"id": "pricing", "url": f"{server.origin}/agent", "auth": auth}]}
        )
    )
    succeeded(workspace.put_server(server.url, {"type": "oauth"}))
    workspace.connect()

    old_key = fleet.secrets["ARRESTOR_MASTER_KEY"]
    new_key = variables(run(ARRESTOR, "keygen"))["ARRESTOR_MASTER_KEY"]
    for keys in (f"{new_key},{old_key}", new_key):
        for replica in fleet.flightdecks:
            replica.stop()
            replica.variables["ARRESTOR_MASTER_KEY"] = keys
        for replica in fleet.flightdecks:
            replica.start()

    server.provider.revoke_access_tokens()
    expect(workspace.look_up(), "ok")
    expect(fleet.agent(workspace.key).hop(), "ok")
    assert server.provider.refreshes == 1
