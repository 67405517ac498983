"""Upstreams of every plane whose tokens come from a client's id and secret."""

import json
import time
from collections.abc import Iterator
from datetime import datetime

import pytest
from compatibility.agent import code, expect
from compatibility.postgres import Postgres

from .fleet import Fleet, wait_until
from .oauth_provider import SCOPE
from .oauth_server import ProtectedServer, serve_protected
from .oauth_workspace import (
    SERVER,
    Workspace,
    message_of,
    new_workspace,
    private_origin,
    start_open_fleet,
    succeeded,
)

# Basic authentication must percent-encode these signs.
SECRET = "a+secret/with:signs%41&more="
UPSTREAMS = [SERVER, "providers/models", "agents/pricing"]
FLEET_FILE = """
workspaces:
  - id: ${WORKSPACE}
    mcp-servers:
      - id: billing
        url: ${ORIGIN}/mcp
        auth:
          type: client-credentials
          token-url: ${ORIGIN}/token
          client-id: ${CLIENT_ID}
          client-secret: ${CLIENT_SECRET}
          scopes: [mcp]
          resource: ${ORIGIN}/mcp
    providers:
      - id: models
        api: openai
        url: ${ORIGIN}/v1
        models: ["*"]
        auth:
          type: client-credentials
          token-url: ${ORIGIN}/token
          client-id: ${CLIENT_ID}
          client-secret: ${CLIENT_SECRET}
          scopes: [mcp]
          audience: ${ORIGIN}/mcp
    agents:
      - id: pricing
        url: ${ORIGIN}/agent
        auth:
          type: client-credentials
          token-url: ${ORIGIN}/token
          client-id: ${CLIENT_ID}
          client-secret: ${CLIENT_SECRET}
          scopes: [mcp]
          audience: ${ORIGIN}/mcp
"""


@pytest.fixture(scope="module")
def fleet(postgres: Postgres) -> Iterator[Fleet]:
    with start_open_fleet(postgres) as fleet:
        yield fleet


@pytest.fixture
def server() -> Iterator[ProtectedServer]:
    with serve_protected() as server:
        server.provider.add_client("arrestor", SECRET, "client_secret_basic")
        yield server


@pytest.fixture
def workspace(fleet: Fleet, server: ProtectedServer) -> Iterator[Workspace]:
    with new_workspace(fleet) as workspace:
        yield workspace


def auth_for(server: ProtectedServer, changes: dict[str, object] | None = None) -> dict[str, object]:
    """A change to None leaves the field out."""
    auth: dict[str, object] = {
        "type": "client-credentials",
        "token-url": server.token_url,
        "client-id": "arrestor",
        "client-secret": SECRET,
        "scopes": [SCOPE],
        "resource": server.url,
    }
    auth.update(changes or {})
    return {name: value for name, value in auth.items() if value is not None}


def variables_for(workspace: Workspace, server: ProtectedServer) -> dict[str, str]:
    return {
        "WORKSPACE": workspace.id,
        "ORIGIN": server.origin,
        "CLIENT_ID": "arrestor",
        "CLIENT_SECRET": SECRET,
    }


def apply_fleet_file(workspace: Workspace, server: ProtectedServer) -> None:
    applied = workspace.run_apply(FLEET_FILE, **variables_for(workspace, server))
    assert applied.returncode == 0, applied.stderr
    assert SECRET not in applied.stdout + applied.stderr


def call_every_plane(workspace: Workspace) -> None:
    agent = workspace.fleet.agent(workspace.key)
    expect(workspace.look_up(), "ok")
    expect(agent.chat(), "ok")
    expect(agent.hop(), "ok")


def test_every_plane_works_at_once_and_after_its_token_is_revoked(
    workspace: Workspace, server: ProtectedServer
) -> None:
    apply_fleet_file(workspace, server)

    call_every_plane(workspace)
    assert [workspace.state(upstream) for upstream in UPSTREAMS] == ["connected"] * 3
    assert len(server.provider.grants) == 3

    server.provider.revoke_access_tokens()

    call_every_plane(workspace)
    assert len(server.provider.grants) == 6
    assert len(server.invoices_looked_up) == 2
    assert workspace.places_that_reveal(server.provider.all_secrets()) == []


def test_tokens_are_renewed_without_a_call(workspace: Workspace, server: ProtectedServer) -> None:
    server.provider.token_seconds = 2
    succeeded(workspace.put_server(server.url, auth_for(server)))

    wait_until("a second token", lambda: len(server.provider.grants) > 1)

    expect(workspace.look_up(), "ok")


def test_a_tokens_life_may_be_a_text(workspace: Workspace, server: ProtectedServer) -> None:
    server.token_endpoint.answer_changes["expires_in"] = "600"
    before = time.time()

    succeeded(workspace.put_server(server.url, auth_for(server)))

    expect(workspace.look_up(), "ok")
    expiry = datetime.fromisoformat(workspace.connection()["expiresAt"]).timestamp()
    assert before <= expiry - 600 <= time.time()


def test_a_tokens_life_may_be_missing(workspace: Workspace, server: ProtectedServer) -> None:
    server.token_endpoint.answer_changes["expires_in"] = None

    succeeded(workspace.put_server(server.url, auth_for(server)))

    expect(workspace.look_up(), "ok")
    connection = workspace.connection()
    assert (connection["state"], connection["expiresAt"]) == ("connected", None)
    assert len(server.provider.grants) == 1


def test_a_disabled_workspace_gets_no_tokens(
    fleet: Fleet, workspace: Workspace, server: ProtectedServer
) -> None:
    server.provider.token_seconds = 1
    succeeded(workspace.put_server(server.url, auth_for(server)))
    workspace.wait_for_state("connected")

    fleet.owner.post(f"{workspace.path}/disable")
    overdue = f"""SELECT id FROM upstream_connections
        WHERE workspace_id = '{workspace.id}' AND lease IS NULL AND renew_at < now()"""
    wait_until("its renewal to be overdue", lambda: fleet.sql(overdue))
    tokens_so_far = len(server.provider.grants)

    # The round that gets another workspace its token would have renewed this one's too.
    with serve_protected() as other_server, new_workspace(fleet) as other:
        other_server.provider.add_client("arrestor", SECRET, "client_secret_basic")
        succeeded(other.put_server(other_server.url, auth_for(other_server)))
        other.wait_for_state("connected")
    assert len(server.provider.grants) == tokens_so_far

    server.provider.token_seconds = 3600
    fleet.owner.post(f"{workspace.path}/enable")
    workspace.wait_until_calls_pass()


def test_auth_may_be_in_camel_case(workspace: Workspace, server: ProtectedServer) -> None:
    auth = auth_for(server, {"token-url": None, "client-id": None, "client-secret": None})
    auth |= {"tokenUrl": server.token_url, "clientId": "arrestor", "clientSecret": SECRET}

    succeeded(workspace.put_server(server.url, auth))

    expect(workspace.look_up(), "ok")


def test_a_client_that_must_authenticate_in_the_body(workspace: Workspace, server: ProtectedServer) -> None:
    server.provider.add_client("arrestor", SECRET, "client_secret_post")

    succeeded(workspace.put_server(server.url, auth_for(server)))

    expect(workspace.look_up(), "ok")


def test_a_wrong_secret_is_reported_once_and_mended_by_the_right_one(
    workspace: Workspace, server: ProtectedServer
) -> None:
    succeeded(workspace.put_server(server.url, auth_for(server, {"client-secret": "a-mistyped-secret"})))

    workspace.wait_for_state("needs_attention")
    assert "invalid_client" in workspace.connection()["problem"]
    assert len(workspace.unconnected_upstreams()) == 1
    assert code(workspace.look_up()) != "ok"
    assert workspace.places_that_reveal(["a-mistyped-secret"]) == []

    succeeded(workspace.put_server(server.url, auth_for(server)))

    expect(workspace.look_up(), "ok")
    assert workspace.unconnected_upstreams() == []
    assert len(workspace.events("UPSTREAM_NEEDS_ATTENTION")) == 1


def test_an_alert_closes_once_the_secret_is_corrected(workspace: Workspace, server: ProtectedServer) -> None:
    alerts = workspace.add_opsgenie()
    succeeded(workspace.put_server(server.url, auth_for(server, {"client-secret": "a-mistyped-secret"})))
    wait_until("an alert", lambda: alerts.open_aliases)

    succeeded(workspace.put_server(server.url, auth_for(server)))

    wait_until("the alert to close", lambda: not alerts.open_aliases, seconds=20)


@pytest.mark.parametrize("method", ["client_secret_basic", "client_secret_post"])
def test_a_wrong_resource_is_not_blamed_on_the_secret(
    workspace: Workspace, server: ProtectedServer, method: str
) -> None:
    server.provider.add_client("arrestor", SECRET, method)

    succeeded(workspace.put_server(server.url, auth_for(server, {"resource": f"{server.origin}/payroll"})))

    workspace.wait_for_state("needs_attention")
    assert "invalid_target" in workspace.connection()["problem"]


def test_what_is_left_out_stays_until_it_is_removed(workspace: Workspace, server: ProtectedServer) -> None:
    succeeded(workspace.put_server(server.url, auth_for(server)))

    succeeded(workspace.put_server(server.url))
    succeeded(
        workspace.put_server(server.url, auth_for(server, {"client-secret": None, "scopes": [SCOPE, "more"]}))
    )

    expect(workspace.look_up(), "ok")
    wait_until("a token for the new scopes", lambda: server.provider.grants[-1].scopes == [SCOPE, "more"])

    succeeded(workspace.put_server(server.url, {"type": "none"}))

    server.authorization_headers.clear()
    assert code(workspace.look_up()) != "ok"
    assert server.authorization_headers == []
    assert "client-credentials" not in workspace.export()


def test_the_secret_does_not_follow_to_another_address(workspace: Workspace, server: ProtectedServer) -> None:
    succeeded(workspace.put_server(server.url, auth_for(server)))
    without_secret = auth_for(server, {"client-secret": None})

    with serve_protected() as other:
        refusals = [
            workspace.put_server(server.url, without_secret | {"token-url": other.token_url}),
            workspace.put_server(other.url, without_secret),
            workspace.put_server(other.url),
        ]

        for refusal in refusals:
            assert refusal.status_code == 400
            assert "client-secret" in message_of(refusal)
        expect(workspace.look_up(), "ok")
        assert other.paths == []


def test_an_export_applies_again_without_changes(workspace: Workspace, server: ProtectedServer) -> None:
    apply_fleet_file(workspace, server)
    call_every_plane(workspace)
    export = workspace.export()
    assert export.count(server.token_url) == 3

    assert workspace.run_apply(export, "--check").returncode == 0
    assert workspace.run_apply(export).returncode == 0

    assert workspace.export() == export
    call_every_plane(workspace)
    assert len(server.provider.grants) == 3


def test_the_query_of_a_token_url_stays_secret(workspace: Workspace, server: ProtectedServer) -> None:
    auth = auth_for(server, {"token-url": f"{server.token_url}?code=hidden-code"})
    succeeded(workspace.put_server(server.url, auth))
    expect(workspace.look_up(), "ok")

    export = workspace.export()
    assert f"{server.token_url}?***" in export
    assert workspace.run_apply(export, "--check").returncode == 0
    assert workspace.run_apply(export).returncode == 0
    assert workspace.export() == export

    server.provider.revoke_access_tokens()
    expect(workspace.look_up(), "ok")
    assert server.token_endpoint.queries == ["code=hidden-code"] * 2
    assert workspace.places_that_reveal(["hidden-code"]) == []


def test_a_check_finds_changed_credentials(workspace: Workspace, server: ProtectedServer) -> None:
    apply_fleet_file(workspace, server)
    applied = variables_for(workspace, server)

    def check(variables: dict[str, str]) -> int:
        return workspace.run_apply(FLEET_FILE, "--check", **variables).returncode

    assert check(applied) == 0
    assert check(applied | {"CLIENT_ID": "another"}) == 3
    assert check(applied | {"CLIENT_SECRET": "another-secret"}) == 3
    del applied["CLIENT_SECRET"]
    assert check(applied) == 0


def test_mistakes_in_auth_are_named(workspace: Workspace, server: ProtectedServer) -> None:
    mistakes: list[tuple[dict[str, object], str]] = [
        ({"type": None}, "type"),
        ({"type": "password"}, "client-credentials"),
        ({"type": "oauth"}, "token-url"),
        ({"token-url": None}, "token-url"),
        ({"token-url": "/token"}, "token-url"),
        ({"client-id": None}, "client-id"),
        ({"client-id": ""}, "client-id"),
        ({"client-secret": None}, "client-secret"),
        ({"client-secret": "${UNEXPANDED}"}, "client-secret"),
        ({"scope": "mcp"}, "scopes"),
    ]
    for changes, named in mistakes:
        refusal = workspace.put_server(server.url, auth_for(server, changes))

        assert refusal.status_code == 400, changes
        assert named in message_of(refusal), changes
        assert SECRET not in refusal.text
    assert server.paths == []


@pytest.mark.parametrize("way", ["route", "file"])
def test_a_bare_type_as_auth_is_shown_its_form(
    workspace: Workspace, server: ProtectedServer, way: str
) -> None:
    fields = {"id": "billing", "url": server.url, "auth": "oauth"}

    if way == "route":
        refusal = workspace.admin.attempt("POST", f"{workspace.path}/mcp-servers", fields)
    else:
        refusal = workspace.attempt_import({"mcp-servers": [fields]})

    assert refusal.status_code == 400
    assert "{type: oauth}" in message_of(refusal)


def test_auth_must_suit_its_upstream(workspace: Workspace, server: ProtectedServer) -> None:
    agent = {"id": "pricing", "url": f"{server.origin}/agent", "auth": auth_for(server)}
    provider = agent | {"api": "openai", "models": ["*"]}
    mistakes = [
        ({"providers": [provider | {"api-key": "a-key"}]}, "api-key"),
        ({"agents": [agent | {"headers": {"Authorization": "Bearer pasted"}}]}, "authorization"),
        ({"agents": [agent | {"auth": {"type": "oauth"}}]}, "mcp"),
    ]
    for fields, named in mistakes:
        refusal = workspace.attempt_import(fields)

        assert refusal.status_code == 400, json.dumps(fields)
        assert named in message_of(refusal).lower()


def test_client_credentials_need_no_person(workspace: Workspace, server: ProtectedServer) -> None:
    succeeded(workspace.put_server(server.url, auth_for(server)))

    assert "oauth" in message_of(workspace.press_connect())


def test_a_workspace_role_cannot_name_a_private_token_url(
    workspace: Workspace, server: ProtectedServer
) -> None:
    succeeded(workspace.put_server(server.url, auth_for(server)))

    with private_origin() as private:
        fields = {"url": server.url, "auth": auth_for(server, {"token-url": f"{private}/token"})}
        refusals = [
            workspace.admin.attempt("POST", f"{workspace.path}/mcp-servers", fields | {"id": "second"}),
            workspace.admin.attempt("PUT", f"{workspace.path}/{SERVER}", fields),
        ]

        for refusal in refusals:
            assert refusal.status_code == 400
            assert "allow-cidrs" in message_of(refusal)
