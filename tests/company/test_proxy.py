"""A fleet whose only way out is a proxy that asks for a password."""

import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import pytest
from benchmark.processes import Failure, reserve_port, serve
from compatibility.admin import Admin
from compatibility.agent import Agent, code, expect
from compatibility.postgres import Postgres
from deploy.fleet import bearer
from deploy.machine import REDIS, http

from .fleet import Fleet, new_fleet, wait_until
from .proxy_network import ACCESS_TOKEN, NEARBY, PRIVATE, PRIVATE_ADDRESS, Network
from .squid import PASSWORD
from .vendors import Account

KEY = "test-only-key-of-the-proxy-tests"
TENANT_KEY = "test-only-key-of-the-tenant"
AUDIENCE = "https://gateway.company.test"
# On Linux it leads to this machine, yet it is not a loopback address.
THIS_MACHINE = "0.0.0.0"

StartGateway = Callable[[Mapping[str, str]], Agent]


def provider(model: str, origin: str) -> dict[str, object]:
    return {"id": model, "api": "openai", "url": f"{origin}/openai/v1", "models": [model]}


def workspace(network: Network) -> dict[str, object]:
    """Each model is named after the way to its provider."""
    return {
        "id": "acme",
        "keys": [{"name": "triage", "secret": KEY}],
        "mcp-servers": [{"id": "crm", "url": network.https("crm.company.test") + "/mcp"}],
        "agents": [{"id": "pricing", "url": network.https("agents.company.test") + "/agents/pricing"}],
        "providers": [
            provider("https", network.https("models.company.test")),
            provider("http", network.http("plain.company.test")),
            provider("stream", network.stream_url),
            provider("blocked", network.https("blocked.company.test")),
            provider("blocked-http", network.http("blocked.company.test")),
            provider("down-http", f"http://plain.company.test:{reserve_port(network.fleet.cleanup)}"),
            provider("misnamed", network.https(NEARBY)),
            provider("nearby", network.http(NEARBY)),
            provider("address", network.http(THIS_MACHINE)),
            provider("loopback", network.http("127.0.0.1")),
            provider("localhost", network.http("localhost")),
            provider("under-localhost", network.http("app.localhost")),
        ],
        "issuers": [{"id": "corp", "issuer": network.issuer.issuer, "audience": AUDIENCE}],
    }


@pytest.fixture(scope="module")
def network(postgres: Postgres) -> Iterator[Network]:
    with new_fleet(postgres) as fleet:
        network = Network(fleet)
        fleet.configure({"oidc.roles": {"platform": "owner"}})
        fleet.add_flightdeck(*network.login.flags(), env=network.variables | network.proxy_variables).start()
        network.add_gateway(network.proxy_variables).start()
        fleet.apply(workspace(network))
        yield network


@pytest.fixture
def fleet(network: Network) -> Fleet:
    return network.fleet


@pytest.fixture
def agent(fleet: Fleet) -> Agent:
    return fleet.agent(KEY)


@pytest.fixture
def start_gateway(network: Network) -> Iterator[StartGateway]:
    """Starts a further gateway with only the given proxy variables, and returns an agent that calls it."""
    with ExitStack() as cleanup:

        def start(variables: Mapping[str, str]) -> Agent:
            gateway = network.add_gateway(variables)
            # Changes would wait for the confirmation of a gateway that had crashed.
            gateway.stop_signal = signal.SIGTERM
            cleanup.callback(gateway.stop)
            gateway.start()
            return network.fleet.agent(KEY, gateway=gateway)

        yield start


def is_forwarded(network: Network, agent: Agent, model: str) -> bool:
    """Makes a call to a provider without TLS, which must succeed. Squid signs what it forwards."""
    expect(agent.chat(model), "ok")
    return "via" in network.upstream.received("/openai/")[-1].headers


def assert_blames_the_proxy(answer: httpx.Response) -> None:
    assert answer.status_code == 502, answer.text
    assert "proxy" in answer.json()["error"]["message"]
    assert "hunter" not in answer.text


def test_without_the_variables_there_is_no_way_out(start_gateway: StartGateway) -> None:
    agent = start_gateway({"HTTP_PROXY": "", "HTTPS_PROXY": ""})
    assert [agent.chat(model).status_code for model in ("https", "http", "nearby")] == [502, 502, 200]


def test_a_call_on_each_plane_goes_through_a_tunnel(network: Network, agent: Agent) -> None:
    for answer in agent.tool(), agent.chat("https"), agent.hop():
        expect(answer, "ok")
    for name in "crm", "models", "agents":
        network.proxy.wait_for_visit("CONNECT", f"{name}.company.test")
    assert not any("proxy-authorization" in request.headers for request in network.upstream.requests)


def test_a_stream_arrives_piece_by_piece(network: Network, agent: Agent) -> None:
    body = {"model": "stream", "stream": True, "messages": [{"role": "user", "content": "Hello"}]}
    with http.stream(
        "POST", f"{agent.gateway}/v1/chat/completions", headers=bearer(KEY), json=body
    ) as answer:
        assert answer.status_code == 200, answer.read()
        lines = answer.iter_lines()
        assert "First" in next(lines)
        network.stream_may_finish.set()
        assert "Second" in "".join(lines)
    network.proxy.wait_for_visit("CONNECT", "stream.company.test")


def test_plain_http_is_forwarded(network: Network, agent: Agent) -> None:
    assert is_forwarded(network, agent, "http")
    network.proxy.wait_for_visit("POST", "plain.company.test")


def test_a_webhook_is_delivered(network: Network, fleet: Fleet) -> None:
    url = network.https("hooks.company.test") + "/hooks/chat"
    fleet.apply(
        {"id": "acme", "webhooks": [{"id": "chat", "format": "slack", "url": url, "events": ["*_KILLED"]}]}
    )
    fleet.owner.post("sessions/doomed/kill?workspace_id=acme")
    [message] = wait_until("the webhook", lambda: network.upstream.received("/hooks/chat"), seconds=20)
    assert b"doomed" in message.body
    network.proxy.wait_for_visit("CONNECT", "hooks.company.test")


def test_a_person_signs_on(network: Network, fleet: Fleet) -> None:
    with httpx.Client(base_url=fleet.flightdeck.url, trust_env=False, timeout=30) as browser:
        answer = network.login.sign_in(browser, Account("alice@company.test", groups=["platform"]))
        assert answer.is_redirect, answer.text
        assert browser.get("/v1/admin/workspaces").status_code == 200
    network.proxy.wait_for_visit("CONNECT", "login.company.test")


def test_an_issuers_keys_are_fetched(network: Network, agent: Agent) -> None:
    token = network.issuer.sign({"sub": "nightly-job", "aud": AUDIENCE})
    expect(agent.with_key(token).chat("loopback"), "ok")
    network.proxy.wait_for_visit("CONNECT", "issuer.company.test")


def test_a_token_is_fetched_with_client_credentials(network: Network, fleet: Fleet, agent: Agent) -> None:
    auth = {
        "type": "client-credentials",
        "token-url": network.https("tokens.company.test") + "/token",
        "client-id": "arrestor",
        "client-secret": "test-only-client-secret",
    }
    billing = provider("billing", network.https("billing.company.test")) | {"auth": auth}
    fleet.apply({"id": "acme", "providers": [billing]})
    expect(agent.chat("billing"), "ok")
    assert network.upstream.received("/openai/")[-1].headers["authorization"] == f"Bearer {ACCESS_TOKEN}"
    network.proxy.wait_for_visit("CONNECT", "tokens.company.test")


@pytest.mark.parametrize(("scheme", "method"), [("https", "CONNECT"), ("http", "POST")])
def test_traces_are_exported(network: Network, start_gateway: StartGateway, scheme: str, method: str) -> None:
    url_of = network.https if scheme == "https" else network.http
    tracing = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": url_of("traces.company.test") + "/hooks",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }
    before = len(network.upstream.received("/hooks/v1/traces"))
    expect(start_gateway(network.proxy_variables | tracing).chat("loopback"), "ok")
    wait_until("a trace", lambda: network.upstream.received("/hooks/v1/traces")[before:], seconds=20)
    network.proxy.wait_for_visit(method, "traces.company.test")


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_lower_case_variable_serves_its_own_scheme(
    network: Network, start_gateway: StartGateway, scheme: str
) -> None:
    agent = start_gateway({f"{scheme}_proxy": network.proxy.url()})
    assert [model for model in ("http", "https") if agent.chat(model).is_success] == [scheme]


def test_the_upper_case_wins_unless_it_is_empty(network: Network, start_gateway: StartGateway) -> None:
    right, wrong = network.proxy.url(), network.proxy.url("wrong")
    agent = start_gateway({"HTTPS_PROXY": right, "https_proxy": wrong, "HTTP_PROXY": "", "http_proxy": right})
    assert [code(agent.chat(model)) for model in ("https", "http")] == ["ok", "ok"]


def test_the_proxys_url_needs_no_scheme(network: Network, start_gateway: StartGateway) -> None:
    expect(start_gateway({"HTTPS_PROXY": network.proxy.url().removeprefix("http://")}).chat("https"), "ok")


def test_the_proxy_itself_may_use_tls(network: Network, start_gateway: StartGateway) -> None:
    agent = start_gateway({"HTTPS_PROXY": network.proxy.tls_url(), "HTTP_PROXY": network.proxy.tls_url()})
    assert [code(agent.chat(model)) for model in ("https", "http")] == ["ok", "ok"]


@pytest.mark.parametrize(
    "no_proxy",
    [
        NEARBY,
        "office.test",
        ".office.test",
        "*.office.test",
        NEARBY + ":{port}",
        "a.test, b.test OFFICE.test,",
        "*",
    ],
)
def test_no_proxy_exempts_a_name(network: Network, start_gateway: StartGateway, no_proxy: str) -> None:
    port = urlsplit(network.http(NEARBY)).port
    agent = start_gateway(network.proxy_variables | {"NO_PROXY": no_proxy.format(port=port)})
    assert not is_forwarded(network, agent, "nearby")
    assert agent.chat("http").is_success == (no_proxy != "*")


def test_no_proxy_exempts_nothing_that_is_only_alike(network: Network, start_gateway: StartGateway) -> None:
    # A range applies to an address in a URL, and not to what a name resolves to.
    no_proxy = f"fice.test,wiki.office,old.{NEARBY},{NEARBY}:1,127.0.0.0/8"
    assert is_forwarded(network, start_gateway(network.proxy_variables | {"NO_PROXY": no_proxy}), "nearby")


@pytest.mark.parametrize("no_proxy", [THIS_MACHINE, "0.0.0.0/8"])
def test_no_proxy_exempts_an_address(
    network: Network, agent: Agent, start_gateway: StartGateway, no_proxy: str
) -> None:
    agent.chat("address")
    network.proxy.wait_for_visit("POST", THIS_MACHINE, 403)
    assert not is_forwarded(
        network, start_gateway(network.proxy_variables | {"no_proxy": no_proxy}), "address"
    )


@pytest.mark.parametrize("model", ["loopback", "localhost", "under-localhost"])
def test_loopback_is_reached_directly(network: Network, agent: Agent, model: str) -> None:
    assert not is_forwarded(network, agent, model)


def test_the_internal_channels_are_direct(network: Network, postgres: Postgres) -> None:
    """They use names here, and the proxy refuses those."""
    variables = network.variables | network.proxy_variables | {"ARRESTOR_INSECURE_PLAINTEXT": "true"}
    with new_fleet(postgres) as fleet:
        database_url = fleet.database_url.replace("127.0.0.1", "database.office.test")
        fleet.add_flightdeck(f"--database-url={database_url}", env=variables).start()
        flightdeck = f"--flightdeck=http://flightdeck.office.test:{fleet.flightdeck.internal_port}"
        ports = [reserve_port(fleet.cleanup) for _ in range(2)]
        peers = ",".join(f"peers.office.test:{port}" for port in ports)
        for port in ports:
            fleet.add_gateway(
                flightdeck, f"--cluster-listen={port}", f"--cluster-peers={peers}", env=variables
            ).launch()

        redis_port = reserve_port(fleet.cleanup)
        redis = [REDIS, "--bind", "127.0.0.1", "--port", redis_port, "--save", ""]
        fleet.cleanup.enter_context(serve(*redis, port=redis_port, log=fleet.directory / "redis.log"))
        redis_url = f"redis://redis.office.test:{redis_port}"
        fleet.add_gateway(flightdeck, f"--redis-url={redis_url}", env=variables).start()

        def have_all_joined() -> bool:
            roles = sorted(gateway["clusterRole"] for gateway in fleet.owner.items("fleet"))
            return roles in (["leader", "redis", "voter"], ["leader", "learner", "redis"])

        wait_until("the gateways to join", have_all_joined)
    internal = {f"{name}.office.test" for name in ("database", "flightdeck", "peers", "redis")}
    assert not internal & {visit.host for visit in network.proxy.visits()}


def test_each_server_logs_its_proxy_and_never_the_password(network: Network, fleet: Fleet) -> None:
    for log in fleet.flightdeck.log(), fleet.gateway.log():
        assert any("proxy" in line and f"127.0.0.1:{network.proxy.port}" in line for line in log.splitlines())
        assert "hunter" not in log


@pytest.mark.parametrize(("model", "method"), [("https", "CONNECT"), ("http", "POST")])
def test_a_wrong_password_is_blamed_on_the_proxy(
    network: Network, start_gateway: StartGateway, model: str, method: str
) -> None:
    url = network.proxy.url("hunter@three")
    assert_blames_the_proxy(start_gateway({"HTTP_PROXY": url, "HTTPS_PROXY": url}).chat(model))
    host = "models.company.test" if model == "https" else "plain.company.test"
    network.proxy.wait_for_visit(method, host, 407)
    assert "hunter" not in network.fleet.gateways[-1].log()


def test_a_tunnel_that_the_proxy_refuses_is_blamed_on_it(network: Network, agent: Agent) -> None:
    assert_blames_the_proxy(agent.chat("blocked"))
    network.proxy.wait_for_visit("CONNECT", "blocked.company.test", 403)


@pytest.mark.parametrize(("model", "cause"), [("blocked-http", "denies"), ("down-http", "cannot connect")])
def test_the_proxys_own_page_reaches_no_agent(agent: Agent, model: str, cause: str) -> None:
    """Such a page can repeat the request's headers, and so a provider's key."""
    answer = agent.chat(model)

    assert_blames_the_proxy(answer)
    assert cause in answer.json()["error"]["message"]
    assert "x-squid-error" not in answer.headers


def test_a_proxy_that_is_down_is_not_gone_around(fleet: Fleet, start_gateway: StartGateway) -> None:
    agent = start_gateway({"HTTP_PROXY": f"http://127.0.0.1:{reserve_port(fleet.cleanup)}"})
    assert_blames_the_proxy(agent.chat("nearby"))


def test_a_certificate_is_checked_inside_the_tunnel(network: Network, agent: Agent) -> None:
    answer = agent.chat("misnamed")
    assert answer.status_code == 502
    assert "certificate" in answer.text
    network.proxy.wait_for_visit("CONNECT", NEARBY)


@pytest.mark.parametrize(
    ("variable", "url"),
    [
        ("HTTPS_PROXY", "socks5://arrestor:hunter@127.0.0.1:1080"),
        ("http_proxy", "http://arrestor:hunter@127.0.0.1:port"),
        ("HTTP_PROXY", f"http://arrestor:{PASSWORD}@127.0.0.1:3128"),
    ],
    ids=["socks", "a bad port", "a password that is not encoded"],
)
def test_a_bad_url_stops_the_start(network: Network, fleet: Fleet, variable: str, url: str) -> None:
    for server in fleet.add_flightdeck(env={variable: url}), network.add_gateway({variable: url}):
        with pytest.raises(Failure):
            server.start()
        assert variable in server.log()
        assert "hunter" not in server.log()


@pytest.fixture(scope="module")
def tenant(network: Network) -> Admin:
    """The admin of the workspace `tenant`, whose URLs may not lead to private addresses."""
    fleet = network.fleet
    fleet.apply({"id": "tenant", "keys": [{"name": "triage", "secret": TENANT_KEY}]})
    token = fleet.owner.post("tokens", {"name": "tenant", "role": "admin", "workspaceId": "tenant"})
    return fleet.flightdeck.admin(token["token"])


def set_provider(tenant: Admin, origin: str) -> httpx.Response:
    file = {"workspaces": [{"id": "tenant", "providers": [provider("own", origin)]}]}
    return tenant.attempt("POST", "config/import", file)


def test_the_guard_leaves_an_unknown_name_to_the_proxy(network: Network, fleet: Fleet, tenant: Admin) -> None:
    set_provider(tenant, network.https("tenant.company.test")).raise_for_status()
    expect(fleet.agent(TENANT_KEY).chat("own"), "ok")
    network.proxy.wait_for_visit("CONNECT", "tenant.company.test")


@pytest.mark.parametrize("address", ["127.0.0.1", PRIVATE_ADDRESS])
def test_the_guard_refuses_a_private_address(network: Network, tenant: Admin, address: str) -> None:
    answer = set_provider(tenant, network.https(address))
    assert answer.status_code == 400
    assert "private address" in answer.text


@pytest.mark.parametrize("host", [NEARBY, PRIVATE, "localhost"])
def test_the_guard_refuses_a_name_that_resolves_to_a_private_address(
    network: Network, fleet: Fleet, tenant: Admin, host: str
) -> None:
    for origin in network.http(host), network.https(host):
        set_provider(tenant, origin).raise_for_status()
        answer = fleet.agent(TENANT_KEY).chat("own")
        assert answer.status_code == 502
        assert "private address" in answer.text
