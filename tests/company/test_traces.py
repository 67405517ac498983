"""An MCP request's `_meta.traceparent` is continued, on every route and in both eras of the protocol."""

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import httpx
import pytest
from compatibility.agent import HANDSHAKE_REVISION, STATELESS_REVISION, Agent, expect, request
from compatibility.postgres import Postgres
from compatibility.upstream import Request

from .fleet import Fleet, new_fleet, wait_until
from .obedient_upstream import ObedientUpstream, add_obedient_upstream

KEY = "the-key-of-the-traced-agent"
CALLERS_SPAN = "00f067aa0ba902b7"


@dataclass(frozen=True)
class Route:
    path: str
    revision: str
    # What /mcp puts before the name of a tool.
    prefix: str = ""

    def __str__(self) -> str:
        return f"{self.path}-{self.prefix}{self.revision}"

    def call(
        self,
        agent: Agent,
        meta: Mapping[str, object],
        headers: Mapping[str, str] | None = None,
        tool: str = "look",
    ) -> httpx.Response:
        name = self.prefix + tool
        all_headers = {"Mcp-Protocol-Version": self.revision, **(headers or {})}
        all_meta = dict(meta)
        if self.revision == STATELESS_REVISION:
            all_headers |= {"Mcp-Method": "tools/call", "Mcp-Name": name}
            all_meta["io.modelcontextprotocol/protocolVersion"] = self.revision
            all_meta["io.modelcontextprotocol/clientCapabilities"] = {}
        else:
            all_headers["Mcp-Session-Id"] = agent.initialize(self.path)
        return agent.mcp(self.path, request("tools/call", {"name": name, "_meta": all_meta}), all_headers)


# On /mcp, the client's era and the server's need not be the same.
ROUTES = [
    Route("/mcp/handshake", HANDSHAKE_REVISION),
    Route("/mcp/stateless", STATELESS_REVISION),
    Route("/mcp", HANDSHAKE_REVISION, "handshake__"),
    Route("/mcp", HANDSHAKE_REVISION, "stateless__"),
    Route("/mcp", STATELESS_REVISION, "handshake__"),
    Route("/mcp", STATELESS_REVISION, "stateless__"),
]
on_every_route = pytest.mark.parametrize("route", ROUTES, ids=str)


@pytest.fixture(scope="module")
def fleet(postgres: Postgres) -> Iterator[Fleet]:
    with new_fleet(postgres) as fleet:
        fleet.add_flightdeck().start()
        fleet.add_gateway().start()
        yield fleet


@pytest.fixture(scope="module", autouse=True)
def upstream(fleet: Fleet) -> ObedientUpstream:
    upstream = add_obedient_upstream(fleet)
    servers = [
        {"id": "handshake", "url": f"{upstream.url}/mcp"},
        {"id": "stateless", "url": f"{upstream.url}/mcp?stateless"},
    ]
    workspace = {
        "id": "acme",
        "keys": [{"name": "traced", "secret": KEY}],
        "mcp-servers": servers,
        "policies": [{"id": "no-deletes", "tools": ["delete"], "action": "deny"}],
    }
    fleet.apply(workspace)
    return upstream


@pytest.fixture(scope="module")
def exporting_gateway(fleet: Fleet, upstream: ObedientUpstream) -> str:
    """Its URL. It sends its spans to the upstream's /hooks/v1/traces."""
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"{upstream.url}/hooks", "OTEL_BSP_SCHEDULE_DELAY": "20"}
    gateway = fleet.add_gateway(env=variables)
    gateway.start()
    return gateway.url


@pytest.fixture
def trace_id() -> str:
    return secrets.token_hex(16)


def traceparent(trace_id: str) -> str:
    return f"00-{trace_id}-{CALLERS_SPAN}-01"


def last_call(upstream: ObedientUpstream) -> Request:
    return [sent for sent in upstream.received("/mcp") if sent.json()["method"] == "tools/call"][-1]


def recorded_trace_id(fleet: Fleet, agent: Agent) -> str:
    [call] = wait_until("the call", lambda: fleet.owner.items("calls", f"session_id={agent.session}"))
    return str(call["traceId"])


@on_every_route
def test_the_trace_is_recorded_and_reaches_the_server(
    fleet: Fleet, upstream: ObedientUpstream, route: Route, trace_id: str
) -> None:
    agent = fleet.agent(KEY)
    context = {"traceparent": traceparent(trace_id), "tracestate": "vendor=meta"}
    answer = expect(route.call(agent, context), "ok")

    assert answer.headers["X-Trace-Id"] == trace_id
    assert recorded_trace_id(fleet, agent) == trace_id
    sent = last_call(upstream)
    for name, value in context.items():
        assert sent.headers[name] == value
        assert sent.json()["params"]["_meta"][name] == value


@on_every_route
def test_meta_wins_over_the_header(
    fleet: Fleet, upstream: ObedientUpstream, route: Route, trace_id: str
) -> None:
    headers = {"traceparent": traceparent(secrets.token_hex(16)), "tracestate": "vendor=header"}
    answer = expect(route.call(fleet.agent(KEY), {"traceparent": traceparent(trace_id)}, headers), "ok")

    assert answer.headers["X-Trace-Id"] == trace_id
    sent = last_call(upstream)
    assert sent.headers["traceparent"] == traceparent(trace_id)
    # That state belongs to the other trace.
    assert "tracestate" not in sent.headers


@on_every_route
def test_a_refusal_is_in_the_trace(fleet: Fleet, route: Route, trace_id: str) -> None:
    agent = fleet.agent(KEY)
    answer = route.call(agent, {"traceparent": traceparent(trace_id)}, tool="delete")

    assert expect(answer, "mcp_policy_denied").json()["error"]["data"]["trace_id"] == trace_id
    assert recorded_trace_id(fleet, agent) == trace_id


@on_every_route
def test_an_invalid_traceparent_leaves_the_header_in_force(
    fleet: Fleet, upstream: ObedientUpstream, route: Route, trace_id: str
) -> None:
    with_line_break = traceparent(secrets.token_hex(16)) + "\r\nX-Injected: 1"
    for invalid in ["", "nonsense", traceparent("0" * 32), with_line_break, 7, None, {"id": 1}]:
        answer = route.call(
            fleet.agent(KEY), {"traceparent": invalid}, {"traceparent": traceparent(trace_id)}
        )
        assert expect(answer, "ok").headers["X-Trace-Id"] == trace_id, invalid
        assert last_call(upstream).headers["traceparent"] == traceparent(trace_id), invalid


@on_every_route
def test_an_invalid_tracestate_does_not_break_the_trace(
    fleet: Fleet, upstream: ObedientUpstream, route: Route, trace_id: str
) -> None:
    for invalid in ["a=1\r\nX-Injected: 1", 7, "a=" + "x" * 100_000]:
        answer = route.call(fleet.agent(KEY), {"traceparent": traceparent(trace_id), "tracestate": invalid})
        assert expect(answer, "ok").headers["X-Trace-Id"] == trace_id
        assert not {"x-injected", "tracestate"} & last_call(upstream).headers.keys()


@on_every_route
def test_the_gateways_span_stands_between_the_caller_and_the_server(
    exporting_gateway: str, upstream: ObedientUpstream, route: Route, trace_id: str
) -> None:
    agent = Agent(exporting_gateway, KEY, session=trace_id)
    expect(route.call(agent, {"traceparent": traceparent(trace_id)}), "ok")

    sent = last_call(upstream)
    _, sent_trace, gateways_span, _ = sent.headers["traceparent"].split("-")
    assert sent_trace == trace_id
    assert gateways_span != CALLERS_SPAN
    assert trace_id in sent.json()["params"]["_meta"]["traceparent"]

    # A span begins with these fields in protobuf: its trace, its own id and its parent's, each after its tag.
    span = bytes.fromhex(f"0a10 {trace_id} 1208 {gateways_span} 2208 {CALLERS_SPAN}")
    wait_until(
        "the span", lambda: any(span in export.body for export in upstream.received("/hooks/v1/traces"))
    )
