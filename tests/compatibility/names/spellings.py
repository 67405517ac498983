"""Settings, and the values and other spellings that the API does not list. Each is tried."""

from collections.abc import Iterator

from ..admin import Admin
from ..agent import Agent, code
from ..fleet import CRM, OPENAI, key
from ..scenario.stage import Stage

CHOICES = {
    "agentic.loop-detection.match": ["tool", "progress"],
    "agentic.loop-detection.mode": ["enforce", "observe"],
    "approval.default-action": ["deny", "approve"],
    "approval.links": ["anonymous", "sign-in", "off"],
    "session.when-missing": ["transport", "key", "untracked", "refuse"],
    "pii.action": ["off", "log", "redact", "block"],
    "pii.types": ["email", "phone", "ssn", "card", "iban", "secret"],
    "guardrail.action": ["off", "log", "block"],
    "revocations.when-stale": ["keep", "refuse"],
    "audit.durability": ["process", "fsync"],
}
CAMEL_CASE_FIELDS: dict[str, dict[str, object]] = {
    "mcpServers": {"mcpServers": [CRM]},
    "expiresAt": {"keys": [{"name": "new", "secret": key("trial"), "expiresAt": "2100-01-01T00:00:00Z"}]},
    "apiKey": {
        "providers": [{"id": "new", "api": "openai", "url": CRM["url"], "models": "*", "apiKey": "x"}]
    },
    "cacheRead": {"providers": [OPENAI | {"prices": {"*": {"input": 1, "cacheRead": 1}}}]},
    "cacheWrite": {"providers": [OPENAI | {"prices": {"*": {"input": 1, "cacheWrite": 1}}}]},
}
POLICY_VARIABLES = [
    *("plane", "key", "session", "server", "tool", "model"),
    *("agent", "skill", "caller", "args", "now"),
]
QUERIES = [
    "sessions?tenant_id=acme",
    *(f"sessions?sort={order}" for order in ("lastSeen", "calls", "errors", "cost")),
    *(f"sessions?plane={plane}" for plane in ("mcp", "llm", "a2a")),
    *(f"usage?group_by={column}" for column in ("workspace", "day", "session", "key", "model")),
]
SESSION_HEADERS = {
    "x-session-id": "killed-for-good",
    "x-claude-code-session-id": "killed-for-good",
    "session-id": "killed-for-good",
    "baggage": "session.id=killed-for-good",
}


def names(stage: Stage) -> Iterator[str]:
    admin = stage.admin
    # Both were given every setting, and a build refuses one that it does not know.
    yield from (f"setting {name}" for name in admin.get("workspaces/strict/settings"))
    [installed] = admin.items("audit/events", "type=INSTALL_SETTINGS_CHANGED")
    yield from (f"setting {name}" for name in installed["data"]["to"])

    for setting, values in CHOICES.items():
        yield from (f"setting {setting}={it}" for it in values if accepts(admin, {"settings": {setting: it}}))
    yield from (f"fleet field {name}" for name, part in CAMEL_CASE_FIELDS.items() if accepts(admin, part))
    yield from (f"policy variable {it}" for it in POLICY_VARIABLES if accepts_policy_variable(admin, it))
    yield from (f"api query {query}" for query in QUERIES if admin.attempt("GET", query).is_success)

    agent = Agent(stage.agent.gateway, stage.agent.key)
    for header, value in SESSION_HEADERS.items():
        if names_the_session(agent, header, value):
            yield f"session header {header}"


def accepts(admin: Admin, part_of_workspace: dict[str, object]) -> bool:
    fleet = {"workspaces": [{"id": "trial", **part_of_workspace}]}
    return admin.attempt("POST", "config/import?dry_run=true", fleet).is_success


def accepts_policy_variable(admin: Admin, variable: str) -> bool:
    return accepts(admin, {"policies": [{"id": "trial", "action": "deny", "when": f"{variable} != null"}]})


def names_the_session(agent: Agent, header: str, value: str) -> bool:
    """`value` names a killed session, so the call is refused only if the gateway reads the header."""
    answer = agent.send("POST", "/mcp/crm/tools/call", {"name": "any"}, {header: value})
    return code(answer) == "mcp_session_killed"
