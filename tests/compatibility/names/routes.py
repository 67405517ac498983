"""The routes outside the admin API. Neither server lists them, so each is tried."""

from collections.abc import Iterator

import httpx
from deploy.machine import http

from ..admin import Browser
from ..agent import Agent, code, request
from ..scenario.stage import Stage

MODEL_CALL = {"model": "small-model", "max_tokens": 10, "messages": []}
LISTING = request("tools/list", {})
# With a body for each POST.
GATEWAY_ROUTES: dict[str, object] = {
    "GET /healthz": None,
    "GET /readyz": None,
    "GET /metrics": None,
    "POST /mcp": LISTING,
    "POST /mcp/crm": LISTING,
    "POST /mcp/crm/tools/call": {"name": "lookup_invoice"},
    "GET /mcp/crm/tools/list": None,
    "POST /v1/chat/completions": MODEL_CALL,
    "POST /v1/responses": MODEL_CALL,
    "POST /v1/embeddings": MODEL_CALL,
    "POST /v1/messages": MODEL_CALL,
    "POST /v1/messages/count_tokens": MODEL_CALL,
    "GET /v1/models": None,
    "GET /v1/models/pinned-model": None,
    "POST /a2a/pricing": request("GetTask", {"id": "1"}),
    "GET /a2a/pricing/.well-known/agent-card.json": None,
    "GET /a2a/pricing/.well-known/agent.json": None,
}
A2A_METHODS = [
    *("SendMessage", "SendStreamingMessage", "GetTask", "ListTasks", "CancelTask", "SubscribeToTask"),
    *("CreateTaskPushNotificationConfig", "GetTaskPushNotificationConfig", "GetExtendedAgentCard"),
    *("ListTaskPushNotificationConfigs", "DeleteTaskPushNotificationConfig"),
    *("message/send", "message/stream", "tasks/get", "tasks/cancel", "tasks/resubscribe"),
]

PAGES = [
    *("/healthz", "/readyz", "/metrics", "/openapi.json", "/sign-in"),
    *("/", "/sessions", "/session?workspace_id=acme&id=everyday", "/approvals", "/approvals/history"),
    *("/calls", "/audit", "/settings?workspace_id=acme", "/connections?workspace_id=acme", "/users"),
]
# These refuse a request that lacks its secret, but not as they would an unknown route.
SIGN_IN_ROUTES = [
    "POST /sign-in",
    "POST /sign-out",
    "GET /sign-in/link/secret",
    "GET /sign-in/start",
    "GET /sign-in/callback",
    "GET /links/token",
    "POST /links/token",
]


def names(stage: Stage) -> Iterator[str]:
    # Another agent, so that these answers are not taken for the scenario's errors.
    agent = Agent(stage.agent.gateway, stage.agent.key)
    for route, body in GATEWAY_ROUTES.items():
        if gateway_serves(agent, route, body):
            yield f"gateway route {route}"
    yield from (f"A2A method {it}" for it in A2A_METHODS if gateway_knows_a2a_method(agent, it))

    browser = Browser(stage.admin.url, stage.held["owner cookie"])
    yield from (f"console page {page}" for page in PAGES if browser.open(page).is_success)
    yield from (f"console route {it}" for it in SIGN_IN_ROUTES if flightdeck_knows(stage.admin.url, it))


def gateway_serves(agent: Agent, route: str, body: object = None) -> bool:
    method, path = route.split()
    return code(agent.send(method, path, body)) == "ok"


def gateway_knows_a2a_method(agent: Agent, method: str) -> bool:
    return code(agent.send("POST", "/a2a/pricing", request(method, {}))) != "A2A_METHOD_NOT_FOUND"


def flightdeck_knows(url: str, route: str) -> bool:
    method, path = route.split()
    answer = http.request(method, url + path)
    unknown = http.request(method, f"{url}/missing")
    return answer.status_code != httpx.codes.METHOD_NOT_ALLOWED and answer.text != unknown.text
