"""Valid values. Generated ones are nearly always refused, so alone they would test only the errors."""

import re
from typing import Any

from compatibility import fleet

WORKSPACE = "acme"
SESSION = "run-1"
KEY = fleet.key(WORKSPACE)
# `confine` puts the mock's URL in its place.
URL = "the mock"

SETTINGS = {**fleet.APPROVALS, "budget.daily-usd": 200, "budget.session-calls": 500, "pii.action": "redact"}
POLICIES = [
    {"id": "no-deletes", "tools": ["delete_*"], "action": "deny", "message": "Open a ticket"},
    {"id": "unused", "tools": ["export_*"], "when": "has(args.all)", "action": "require-approval"},
]
# One of each kind of thing that a workspace holds, by the name of its list.
RESOURCES: dict[str, dict[str, Any]] = {
    "keys": {"name": "triage", "budget": {"daily-calls": 1000}},
    "policies": POLICIES[0],
    "mcp-servers": fleet.CRM | {"url": URL},
    "providers": fleet.OPENAI | {"url": URL},
    "agents": fleet.PRICING | {"url": URL},
    "issuers": {"id": "staff", "issuer": URL, "jwks-url": URL, "audience": "arrestor"},
    "webhooks": {"id": "ops", "url": URL, "secret": fleet.WEBHOOK_SECRET, "events": ["*_APPROVAL_REQUESTED"]},
}
# The upstreams that have a connection, by the name of their list.
PROTECTED = "protected"
CLIENT_CREDENTIALS = {"type": "client-credentials", "token-url": URL, "client-id": "a", "client-secret": "b"}
AUTHS = {"mcp-servers": {"type": "oauth"}, "providers": CLIENT_CREDENTIALS, "agents": CLIENT_CREDENTIALS}
WHOLE_WORKSPACE = {
    "id": WORKSPACE,
    "settings": SETTINGS,
    **{kind: [resource] for kind, resource in RESOURCES.items()},
    "policies": POLICIES,
}
PERSON = {"name": "reviewer@example.com", "role": "reviewer", "workspaceId": WORKSPACE}

# Path parameters, by the segment before them. Any other is the first item of the list at that path.
PATH_VALUES = {
    "workspaces": WORKSPACE,
    "roles": WORKSPACE,
    "sessions": SESSION,
    "settings": "pii.action",
    "actions": "7b0c6f0e-5d0a-4c56-9d3b-2f6f4a1e8c90",
    **{kind: resource.get("id") or resource["name"] for kind, resource in RESOURCES.items()},
}
# Query parameters, by name.
QUERY_VALUES = {
    "workspace_id": WORKSPACE,
    "session_id": SESSION,
    "server_id": "crm",
    "tool_name": "lookup_invoice",
    "action": "approve",
    "name": "owner",
    "limit": 1,
    "nonce": "0123456789abcdef0123456789abcdef",
}


def renamed(resource: dict[str, Any]) -> dict[str, Any]:
    return resource | {"id" if "id" in resource else "name": "another"}


# By a pattern for the operation's method and path. An operation that matches none gets `{}`.
BODIES: dict[str, Any] = {
    r"POST .*/config/\w+": {"workspaces": [WHOLE_WORKSPACE | {"settings": {"pii.action": "block"}}]},
    r"POST .*/(tokens|users)": PERSON | {"name": "another@example.com"},
    r"PUT .*/roles/{\w+}": {"role": "viewer"},
    r"POST .*/prices/import": {"some-model": {"litellm_provider": "openai", "input_cost_per_token": 2e-6}},
    r"POST .*/replay": {"settings": {"agentic.loop-detection.repetition-threshold": 2}},
    r"POST .*/(kill|revive|pause|resume|resolve)": {"reason": "Checked the invoice"},
    r"POST .*/workspaces": {"id": "another"},
    r"(PUT|PATCH) .*/workspaces/{\w+}": {"id": WORKSPACE, "settings": SETTINGS},
    r"(PUT|PATCH) .*/settings": SETTINGS,
    r"PUT .*/policies": POLICIES,
    r"POST .*/policy-trial": POLICIES[1],
    **{rf"POST .*/{kind}": renamed(resource) for kind, resource in RESOURCES.items()},
    **{rf"PUT .*/{kind}/{{\w+}}": resource for kind, resource in RESOURCES.items()},
}


def body_for(operation: str) -> Any:
    return next((body for pattern, body in BODIES.items() if re.fullmatch(pattern, operation)), {})
