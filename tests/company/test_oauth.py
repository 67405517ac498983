"""MCP's authorization flow: finding the authorization server, coming back from it, and losing the grant."""

from collections.abc import Iterator

import httpx
import pytest
from compatibility.admin import Browser
from compatibility.agent import code, expect
from compatibility.postgres import Postgres
from deploy.machine import http
from harness.background import in_background

from .fleet import Fleet, wait_until
from .oauth_oidc_provider import OidcProvider
from .oauth_provider import SCOPE
from .oauth_server import TENANT_METADATA_PATHS, ProtectedServer, serve_protected
from .oauth_workspace import (
    SERVER,
    Workspace,
    message_of,
    new_workspace,
    private_origin,
    start_open_fleet,
    succeeded,
)

OAUTH = {"type": "oauth"}
CLIENT_SECRET = "the-secret-of-a-registered-client"


@pytest.fixture(scope="module")
def fleet(postgres: Postgres) -> Iterator[Fleet]:
    with start_open_fleet(postgres) as fleet:
        yield fleet


@pytest.fixture
def server() -> Iterator[ProtectedServer]:
    with serve_protected() as server:
        yield server


@pytest.fixture
def workspace(fleet: Fleet, server: ProtectedServer) -> Iterator[Workspace]:
    with new_workspace(fleet) as workspace:
        succeeded(workspace.put_server(server.url, OAUTH))
        yield workspace


def callback_url(fleet: Fleet) -> str:
    return f"{fleet.flightdeck.url}/oauth/callback"


def assert_nothing_was_exchanged(workspace: Workspace, server: ProtectedServer) -> None:
    assert server.token_endpoint.forms == []
    assert workspace.state() != "connected"
    assert workspace.events("UPSTREAM_CONNECTED") == []


def test_a_server_is_unusable_until_it_is_connected(workspace: Workspace, server: ProtectedServer) -> None:
    assert workspace.state() == "not_connected"
    assert len(workspace.unconnected_upstreams()) == 1
    assert "connect" in message_of(workspace.look_up("too early")).lower()

    workspace.connect()

    expect(workspace.look_up("in time"), "ok")
    assert server.invoices_looked_up == ["in time"]
    assert workspace.unconnected_upstreams() == []
    connection = workspace.connection()
    assert connection["state"] == "connected"
    assert connection["connectedBy"] == f"user:{workspace.admin_name}"
    assert connection["connectedAt"] < connection["expiresAt"]
    [event] = workspace.events("UPSTREAM_CONNECTED")
    assert event["actor"] == f"user:{workspace.admin_name}"


def test_applying_the_same_file_keeps_the_connection(workspace: Workspace, server: ProtectedServer) -> None:
    workspace.connect()

    succeeded(workspace.put_server(server.url, OAUTH))
    succeeded(workspace.put_server(server.url))
    assert workspace.run_apply(workspace.export(), "--check").returncode == 0

    assert workspace.state() == "connected"
    expect(workspace.look_up(), "ok")


def test_a_revoked_grant_is_reported_once_and_mended_by_reconnecting(
    fleet: Fleet, workspace: Workspace, server: ProtectedServer
) -> None:
    receiver = fleet.add_upstream()
    webhook = {"id": "ops", "format": "slack", "url": f"{receiver.url}/hooks/ops", "events": ["*ATTENTION"]}
    succeeded(workspace.attempt_import({"webhooks": [webhook]}))
    workspace.connect()
    expect(workspace.look_up("before"), "ok")

    server.provider.revoke_grants()

    assert code(workspace.look_up("meets the revocation")) != "ok"
    workspace.wait_for_state("needs_attention")
    assert "invalid_grant" in workspace.connection()["problem"]
    assert "connect" in message_of(workspace.look_up("afterwards")).lower()
    [problem] = workspace.unconnected_upstreams()
    assert "billing" in problem["subject"]
    assert "Reconnect" in workspace.connections_page()
    [delivery] = wait_until("the webhook", lambda: receiver.received("/hooks/ops"))
    assert b"billing" in delivery.body

    # A server that keeps its clients in memory forgets them too.
    server.provider.clients.clear()
    workspace.connect()

    expect(workspace.look_up("mended"), "ok")
    assert server.invoices_looked_up == ["before", "mended"]
    assert workspace.unconnected_upstreams() == []
    [event] = workspace.events("UPSTREAM_NEEDS_ATTENTION")
    assert (event["data"]["plane"], event["data"]["serverId"]) == ("mcp", "billing")
    assert "invalid_grant" in event["data"]["reason"]


def test_an_alert_closes_once_the_server_is_reconnected(
    workspace: Workspace, server: ProtectedServer
) -> None:
    alerts = workspace.add_opsgenie()
    server.provider.gives_refresh_tokens = False
    server.provider.token_seconds = 1
    workspace.connect()
    wait_until("an alert", lambda: alerts.open_aliases)

    server.provider.token_seconds = 3600
    workspace.connect()

    wait_until("the alert to close", lambda: not alerts.open_aliases, seconds=20)


def test_renewal_outlasts_an_outage_of_the_token_endpoint(
    workspace: Workspace, server: ProtectedServer
) -> None:
    workspace.connect()
    expect(workspace.look_up(), "ok")

    server.token_endpoint.is_down_for_refreshes = True
    server.provider.revoke_access_tokens()
    assert "retried" in message_of(workspace.look_up())
    assert workspace.state() == "retrying"
    assert "503" in workspace.connection()["problem"]

    server.token_endpoint.is_down_for_refreshes = False
    workspace.wait_for_state("connected")
    workspace.wait_until_calls_pass()
    assert workspace.connection()["problem"] is None
    assert workspace.events("UPSTREAM_NEEDS_ATTENTION") == []


def test_a_token_that_expires_in_an_outage_is_reported_and_still_renewed(
    workspace: Workspace, server: ProtectedServer
) -> None:
    server.provider.token_seconds = 1
    server.token_endpoint.is_down_for_refreshes = True
    workspace.connect()

    wait_until("the event", lambda: workspace.events("UPSTREAM_NEEDS_ATTENTION"))
    server.provider.token_seconds = 3600
    server.token_endpoint.is_down_for_refreshes = False

    workspace.wait_for_state("connected")
    workspace.wait_until_calls_pass()
    assert len(workspace.events("UPSTREAM_NEEDS_ATTENTION")) == 1


def test_a_refresh_token_that_is_not_rotated_is_kept(workspace: Workspace, server: ProtectedServer) -> None:
    server.provider.rotates_refresh_tokens = False
    server.provider.token_seconds = 2

    workspace.connect()

    wait_until("a second refresh", lambda: server.provider.refreshes >= 2)
    expect(workspace.look_up(), "ok")


def test_without_a_refresh_token_a_person_is_needed_at_expiry(
    workspace: Workspace, server: ProtectedServer
) -> None:
    server.provider.gives_refresh_tokens = False
    server.provider.token_seconds = 1
    workspace.connect()

    workspace.wait_for_state("needs_attention")

    assert "refresh token" in workspace.connection()["problem"]


def test_a_kill_stops_a_call_that_waits_for_a_token(
    fleet: Fleet, workspace: Workspace, server: ProtectedServer
) -> None:
    workspace.connect()
    agent = fleet.agent(workspace.key)
    expect(agent.tool("lookup_invoice", "billing", invoice_id="before"), "ok")
    server.token_endpoint.may_answer.clear()
    server.provider.revoke_access_tokens()
    call = in_background(agent.tool, "lookup_invoice", "billing", invoice_id="killed")
    wait_until("the call to ask for a renewal", lambda: server.provider.refreshes)

    workspace.admin.post(f"sessions/{agent.session}/kill?wait=true")
    server.token_endpoint.may_answer.set()

    assert "stopped while it waited" in message_of(call.result())
    assert server.invoices_looked_up == ["before"]
    wait_until(
        "the call to be listed as not sent", lambda: workspace.admin.items("calls", "outcome=not_sent")
    )


def test_a_rotated_token_does_not_wait_for_the_audit(
    fleet: Fleet, workspace: Workspace, server: ProtectedServer
) -> None:
    workspace.connect()

    with fleet.locked_chains(workspace.id):
        server.provider.revoke_access_tokens()
        # A gateway gets only tokens that have been stored.
        expect(workspace.look_up(), "ok")

    assert server.provider.refreshes == 1


def test_disconnecting_stops_the_calls(workspace: Workspace) -> None:
    workspace.connect()
    expect(workspace.look_up(), "ok")

    workspace.admin.send("DELETE", f"{workspace.path}/{SERVER}/connection")

    assert workspace.state() == "not_connected"
    assert "connect" in message_of(workspace.look_up()).lower()
    [event] = workspace.events("UPSTREAM_DISCONNECTED")
    assert event["actor"] == f"user:{workspace.admin_name}"


def test_a_reviewer_can_neither_connect_nor_disconnect(workspace: Workspace) -> None:
    reviewer = workspace.add_user(f"rex@{workspace.id}.example.com", "reviewer")

    assert reviewer.attempt("POST", f"{workspace.path}/{SERVER}/connect").status_code == 403
    assert reviewer.attempt("DELETE", f"{workspace.path}/{SERVER}/connection").status_code == 403


def test_an_abandoned_reconnection_leaves_the_connection(workspace: Workspace) -> None:
    workspace.connect()

    workspace.come_back(workspace.consent("deny"))

    assert workspace.state() == "connected"
    expect(workspace.look_up(), "ok")


def test_a_callback_works_once(workspace: Workspace, server: ProtectedServer) -> None:
    callback = workspace.consent()
    assert workspace.come_back(callback).is_redirect

    assert workspace.come_back(callback).is_client_error

    assert len(server.token_endpoint.forms) == 1
    expect(workspace.look_up(), "ok")


def test_a_callback_is_refused_to_another_person(
    fleet: Fleet, workspace: Workspace, server: ProtectedServer
) -> None:
    colleague = workspace.add_user(f"bob@{workspace.id}.example.com", "admin")
    their_browser = Browser.sign_in(fleet.flightdeck.url, colleague.token)

    assert workspace.come_back(workspace.consent(), their_browser).is_client_error

    assert_nothing_was_exchanged(workspace, server)


def test_a_callback_needs_a_sign_in(workspace: Workspace, server: ProtectedServer) -> None:
    callback = workspace.consent()

    answer = http.get(callback)

    assert answer.headers["Location"].startswith("/sign-in")
    assert_nothing_was_exchanged(workspace, server)


def test_a_callback_must_name_its_issuer_exactly(workspace: Workspace, server: ProtectedServer) -> None:
    with_a_slash = workspace.consent().copy_set_param("iss", f"{server.origin}/")
    assert workspace.come_back(with_a_slash).is_client_error

    without_issuer = workspace.consent().copy_remove_param("iss")
    assert workspace.come_back(without_issuer).is_client_error

    denied_by_another = workspace.consent("deny").copy_set_param("iss", f"{server.origin}/other")
    page = workspace.come_back(denied_by_another)
    assert page.is_client_error
    assert "Not today" not in page.text

    assert_nothing_was_exchanged(workspace, server)


def test_an_issuer_that_does_not_promise_its_name_may_leave_it_out(
    workspace: Workspace, server: ProtectedServer
) -> None:
    server.issuer_metadata.clear()

    workspace.come_back(workspace.consent().copy_remove_param("iss"))

    assert workspace.state() == "connected"


def test_a_denied_consent_is_explained(workspace: Workspace, server: ProtectedServer) -> None:
    page = workspace.come_back(workspace.consent("deny"))

    assert "Not today" in page.text
    assert_nothing_was_exchanged(workspace, server)


def test_a_server_without_registration_asks_for_a_client_id(
    fleet: Fleet, workspace: Workspace, server: ProtectedServer
) -> None:
    server.issuer_metadata["registration_endpoint"] = None

    message = message_of(workspace.press_connect())

    assert "client-id" in message
    assert callback_url(fleet) in message


@pytest.mark.parametrize(
    ("method", "secret"),
    [("client_secret_basic", CLIENT_SECRET), ("client_secret_post", CLIENT_SECRET), ("none", None)],
)
def test_a_client_that_was_registered_by_hand(
    fleet: Fleet, workspace: Workspace, server: ProtectedServer, method: str, secret: str | None
) -> None:
    server.issuer_metadata["registration_endpoint"] = None
    server.provider.add_client("arrestor", secret, method, callback_url(fleet))
    auth = {"type": "oauth", "client-id": "arrestor", **({"client-secret": secret} if secret else {})}
    succeeded(workspace.put_server(server.url, auth))

    workspace.connect()

    expect(workspace.look_up(), "ok")


def test_a_client_secret_does_not_go_to_a_new_issuer(
    fleet: Fleet, workspace: Workspace, server: ProtectedServer
) -> None:
    server.provider.add_client("arrestor", CLIENT_SECRET, "client_secret_basic", callback_url(fleet))
    auth = {"type": "oauth", "client-id": "arrestor", "client-secret": CLIENT_SECRET}
    succeeded(workspace.put_server(server.url, auth))
    workspace.connect()

    with serve_protected() as successor:
        server.resource_metadata["authorization_servers"] = [successor.origin]

        assert successor.origin in message_of(workspace.press_connect())


@pytest.mark.parametrize("methods", [None, ["plain"]])
def test_an_issuer_without_s256_is_refused(
    workspace: Workspace, server: ProtectedServer, methods: list[str] | None
) -> None:
    server.issuer_metadata["code_challenge_methods_supported"] = methods

    assert "S256" in message_of(workspace.press_connect())


def test_metadata_about_something_else_is_refused(workspace: Workspace, server: ProtectedServer) -> None:
    server.resource_metadata["resource"] = f"{server.origin}/payroll"
    assert "/payroll" in message_of(workspace.press_connect())

    server.resource_metadata.clear()
    server.issuer_metadata["issuer"] = f"{server.origin}/tenant"
    assert "issuer" in message_of(workspace.press_connect())

    assert server.provider.clients == {}


def test_the_authorization_endpoint_must_be_a_web_address(
    workspace: Workspace, server: ProtectedServer
) -> None:
    server.issuer_metadata["authorization_endpoint"] = "about:blank"

    assert "https" in message_of(workspace.press_connect())


def test_the_resource_may_be_the_whole_origin(workspace: Workspace, server: ProtectedServer) -> None:
    server.resource_metadata["resource"] = server.origin

    assert httpx.URL(workspace.authorization_url()).params["resource"] == server.origin


def test_the_query_of_a_servers_url_stays_secret(workspace: Workspace, server: ProtectedServer) -> None:
    succeeded(workspace.put_server(f"{server.url}?tenant=hidden", OAUTH))
    server.has_resource_metadata = False

    assert "hidden" not in workspace.authorization_url()


def test_without_resource_metadata_the_server_is_its_own_issuer(
    workspace: Workspace, server: ProtectedServer
) -> None:
    server.has_resource_metadata = False
    succeeded(workspace.put_server(server.url, {"type": "oauth", "scopes": [SCOPE]}))

    workspace.connect()

    expect(workspace.look_up(), "ok")


@pytest.mark.parametrize("metadata_path", TENANT_METADATA_PATHS)
def test_an_issuer_may_have_a_path(workspace: Workspace, server: ProtectedServer, metadata_path: str) -> None:
    server.move_issuer_to_tenant(metadata_path)

    workspace.connect()

    expect(workspace.look_up(), "ok")


def test_a_workspace_roles_server_cannot_lead_to_a_private_issuer(
    workspace: Workspace, server: ProtectedServer
) -> None:
    workspace.admin.send("DELETE", f"{workspace.path}/{SERVER}")
    workspace.admin.post(f"{workspace.path}/mcp-servers", {"id": "billing", "url": server.url, "auth": OAUTH})

    with private_origin() as private:
        server.resource_metadata["authorization_servers"] = [private]

        assert "allow-cidrs" in message_of(workspace.press_connect())


def test_tokens_do_not_follow_a_server_to_another_address(workspace: Workspace) -> None:
    workspace.connect()
    expect(workspace.look_up(), "ok")
    late_callback = workspace.consent()

    with serve_protected() as moved:
        succeeded(workspace.put_server(moved.url, OAUTH))
        assert workspace.come_back(late_callback).is_client_error

        assert workspace.state() == "not_connected"
        assert code(workspace.look_up()) != "ok"
        assert moved.authorization_headers == []

        workspace.connect()
        expect(workspace.look_up(), "ok")


def test_a_separate_openid_provider_as_the_issuer(fleet: Fleet, workspace: Workspace) -> None:
    provider = OidcProvider(fleet)
    with serve_protected(verifier=provider) as server:
        server.resource_metadata["authorization_servers"] = [provider.issuer]
        succeeded(workspace.put_server(server.url, OAUTH))

        authorization_url = workspace.authorization_url()
        asked_for = httpx.URL(authorization_url).params
        assert asked_for["scope"].split() == [SCOPE, "offline_access"]
        assert asked_for["prompt"] == "consent"
        assert workspace.come_back(provider.log_in(authorization_url)).is_redirect
        expect(workspace.look_up(), "ok")

        provider.revoked_tokens.add(server.authorization_headers[-1].removeprefix("Bearer "))
        expect(workspace.look_up(), "ok")
