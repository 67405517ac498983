"""A stored credential never follows its webhook or upstream to another scheme, host or port."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import pytest
from compatibility.postgres import Postgres

from .fleet import CountingUpstream, Fleet, new_fleet

STORED = "c3RvcmVkLWNyZWRlbnRpYWwtMDEyMzQ1"
# The scheme, host and port that take the place of http://127.0.0.1:PORT. All of them are this test's own.
MOVES = ["https://127.0.0.1:{port}", "http://localhost:{port}", "http://127.0.0.1:{other_port}"]


@dataclass(frozen=True)
class Holder:
    """Something that stores a credential."""

    section: str
    fields: Mapping[str, object]
    credential: Mapping[str, object]

    def without_credential(self, url: str) -> dict[str, object]:
        return {"id": "holder", "url": url, **self.fields}

    def with_credential(self, url: str) -> dict[str, object]:
        return {**self.without_credential(url), **self.credential}


def webhook(format: str, credential: Mapping[str, object]) -> Holder:
    return Holder("webhooks", {"format": format, "events": ["API_KEY_PAUSED"]}, credential)


PROVIDER = {"api": "openai", "models": ["*"]}
HEADERS = {"headers": {"X-Api-Key": STORED}}
HOLDERS = {
    "json": webhook("json", {"secret": f"whsec_{STORED}"}),
    "pagerduty": webhook("pagerduty", {"token": STORED}),
    "opsgenie": webhook("opsgenie", {"token": STORED}),
    "splunk": webhook("splunk", {"token": STORED}),
    "server-headers": Holder("mcp-servers", {}, HEADERS),
    "agent-headers": Holder("agents", {}, HEADERS),
    "provider-headers": Holder("providers", PROVIDER, HEADERS),
    "provider-api-key": Holder("providers", PROVIDER, {"api-key": STORED}),
}


@pytest.fixture(scope="module")
def fleet(postgres: Postgres) -> Iterator[Fleet]:
    with new_fleet(postgres) as fleet:
        fleet.add_flightdeck().start()
        yield fleet


@pytest.fixture(scope="module")
def home(fleet: Fleet) -> CountingUpstream:
    return fleet.add_upstream()


@pytest.fixture(scope="module")
def elsewhere(fleet: Fleet) -> CountingUpstream:
    return fleet.add_upstream()


@pytest.fixture
def moves(home: CountingUpstream, elsewhere: CountingUpstream) -> list[str]:
    return [move.format(port=home.port, other_port=elsewhere.port) for move in MOVES]


def assert_refused(fleet: Fleet, workspace: str, section: str, moved: Mapping[str, object]) -> None:
    """By both ways to change something, and with nothing saved."""
    path = f"workspaces/{workspace}/{section}/holder"
    before = fleet.owner.get(path)
    fleet_file = {"workspaces": [{"id": workspace, section: [moved]}]}
    by_route = fleet.owner.attempt("PUT", path, moved)
    by_import = fleet.owner.attempt("POST", "config/import", fleet_file)
    for answer in [by_route, by_import]:
        assert answer.status_code == 400, moved
        assert "holder" in answer.text
        assert STORED not in answer.text
    assert fleet.owner.get(path) == before


@pytest.mark.parametrize("name", HOLDERS)
def test_a_move_needs_the_credential_again(
    fleet: Fleet, home: CountingUpstream, moves: list[str], name: str
) -> None:
    holder = HOLDERS[name]
    fleet.apply({"id": name, holder.section: [holder.with_credential(f"{home.url}/hooks/1")]})
    for origin in moves:
        assert_refused(fleet, name, holder.section, holder.without_credential(f"{origin}/hooks/1"))

    path = f"workspaces/{name}/{holder.section}/holder"
    fleet.owner.send("PUT", path, holder.without_credential(f"{home.url}/hooks/another-path"))
    for origin in moves:
        fleet.owner.send("PUT", path, holder.with_credential(f"{origin}/hooks/1"))


@pytest.mark.parametrize("section", ["mcp-servers", "agents", "providers"])
def test_a_client_secret_follows_neither_the_upstream_nor_the_token_url(
    fleet: Fleet, home: CountingUpstream, moves: list[str], section: str
) -> None:
    workspace = f"client-of-{section}"
    fields = PROVIDER if section == "providers" else {}
    auth = {"type": "client-credentials", "token-url": f"{home.url}/token", "client-id": "arrestor"}
    upstream = {"id": "holder", "url": f"{home.url}/api", **fields}
    fleet.apply({"id": workspace, section: [{**upstream, "auth": {**auth, "client-secret": STORED}}]})

    for origin in moves:
        moved_auth = {**auth, "token-url": f"{origin}/token"}
        assert_refused(fleet, workspace, section, {**upstream, "auth": moved_auth})
        # The upstream would get the tokens that the secret buys.
        moved_upstream = {**upstream, "url": f"{origin}/api"}
        assert_refused(fleet, workspace, section, moved_upstream)
        assert_refused(fleet, workspace, section, {**moved_upstream, "auth": auth})
    fleet.owner.send("PUT", f"workspaces/{workspace}/{section}/holder", {**upstream, "auth": auth})


def test_an_oauth_clients_secret_does_not_follow_its_server(
    fleet: Fleet, home: CountingUpstream, moves: list[str]
) -> None:
    auth = {"type": "oauth", "client-id": "arrestor"}
    server = {"id": "holder", "url": f"{home.url}/mcp", "auth": {**auth, "client-secret": STORED}}
    fleet.apply({"id": "oauth", "mcp-servers": [server]})

    for origin in moves:
        moved = {"id": "holder", "url": f"{origin}/mcp"}
        assert_refused(fleet, "oauth", "mcp-servers", moved)
        assert_refused(fleet, "oauth", "mcp-servers", {**moved, "auth": auth})


def test_a_token_goes_along_to_another_path_but_not_into_another_format(
    fleet: Fleet, home: CountingUpstream
) -> None:
    splunk = HOLDERS["splunk"]
    fleet.apply({"id": "kept", "webhooks": [splunk.with_credential(f"{home.url}/hooks/first")]})
    fleet.apply({"id": "kept", "webhooks": [splunk.without_credential(f"{home.url}/hooks/second")]})
    fleet.owner.post("workspaces/kept/webhooks/holder/test")
    [request] = home.received("/hooks/second")
    assert request.headers["authorization"] == f"Splunk {STORED}"

    assert_refused(
        fleet, "kept", "webhooks", HOLDERS["pagerduty"].without_credential(f"{home.url}/hooks/second")
    )


@pytest.mark.parametrize("format", ["slack", "teams"])
def test_a_webhook_whose_url_is_its_only_credential_moves_freely(
    fleet: Fleet, home: CountingUpstream, elsewhere: CountingUpstream, format: str
) -> None:
    holder = webhook(format, {})
    fleet.apply({"id": format, "webhooks": [holder.with_credential(f"{home.url}/hooks/old?sig={STORED}")]})
    fleet.apply({"id": format, "webhooks": [holder.with_credential(f"{elsewhere.url}/hooks/{format}")]})
    fleet.owner.post(f"workspaces/{format}/webhooks/holder/test")

    [request] = elsewhere.received(f"/hooks/{format}")
    assert STORED not in repr(request)
