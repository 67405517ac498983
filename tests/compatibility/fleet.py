"""The workspaces and settings of a recording. Every secret here is made up, and opens only the stand-ins.

The tests expect to find these values in the recordings, so add to them and change none.
"""

import base64

from .upstream import CLOSED_URL, URL


def key(workspace: str, name: str = "triage") -> str:
    return f"test-only-key-of-{name}-in-{workspace}"


SERVER_TOKEN = "test-only-server-token"
SERVER_PATH = "/mcp?token=test-only-query"
OPENAI_KEY = "test-only-openai-key"
ANTHROPIC_KEY = "test-only-anthropic-key"
AGENT_TOKEN = "test-only-agent-token"
WEBHOOK_SECRET = "whsec_" + base64.b64encode(b"test-only-webhook-secret").decode()
SLACK_PATH = "/hooks/slack/test-only-path"
PAGERDUTY_KEY = "test-only-routing-key"
SPLUNK_TOKEN = "test-only-splunk-token"

INSTALL_SETTINGS = {
    "gateway.agentic.loop-detection.enabled": True,
    "gateway.agentic.loop-detection.auto-kill": False,
    "gateway.agentic.loop-detection.repetition-threshold": 3,
    # The two other spellings of the prefix.
    "dvara.agentic.loop-detection.cycle-max-length": 3,
    "dvara.mcp-gateway.agentic.loop-detection.cycle-repetitions": 4,
    "gateway.agentic.loop-detection.max-calls-per-minute": 600,
    "gateway.agentic.loop-detection.history-size": 50,
    "gateway.agentic.loop-detection.history-ttl": "12h",
    "gateway.agentic.loop-detection.cluster-timeout": "10s",
    "gateway.revocations.poll-interval": "500ms",
    "gateway.revocations.push": True,
    "gateway.revocations.stale-after": "1h",
    "outbound.allow-cidrs": ["10.0.0.0/8"],
    "oidc.roles": {"platform": "owner", "payments": "admin:acme"},
}

EVERY_WORKSPACE_SETTING = {
    "agentic.loop-detection.enabled": True,
    "agentic.loop-detection.auto-kill": False,
    "agentic.loop-detection.repetition-threshold": 2,
    "agentic.loop-detection.max-calls-per-minute": 30,
    "agentic.loop-detection.match": "tool",
    "agentic.loop-detection.polling-tools": ["poll_*"],
    "agentic.loop-detection.mode": "observe",
    "approval.required-tools": ["delete_*"],
    "approval.required-servers": ["ledger"],
    "approval.required-agents": ["billing"],
    "approval.required-skills": ["refund"],
    "approval.timeout-seconds": 604_800,
    "approval.default-action": "approve",
    "approval.max-hold-seconds": 0,
    "approval.max-open-per-key": 1,
    "approval.links": "sign-in",
    "session.when-missing": "refuse",
    "a2a.max-delegation-depth": 1,
    "budget.session-calls": 500,
    "budget.session-usd": 5.25,
    "budget.daily-usd": 200,
    "budget.monthly-usd": 3000,
    "budget.default-output-tokens": 256,
    "pii.action": "block",
    "pii.types": ["email", "phone", "ssn", "card", "iban", "secret"],
    "pii.patterns": ["EMP-[0-9]{6}"],
    "guardrail.action": "log",
    "guardrail.patterns": [r"(?i)drop\s+table"],
    "upstream.timeout-seconds": 60,
    "revocations.when-stale": "refuse",
    "audit.durability": "fsync",
}

# Each is a workspace with that one cap. A chat call costs $0.20 and reserves about $0.03, so one call fits.
BUDGETS = {"session-calls": 1, "session-usd": 0.21, "daily-usd": 0.21, "monthly-usd": 0.21}

CRM = {"id": "crm", "url": URL + SERVER_PATH, "headers": {"Authorization": f"Bearer {SERVER_TOKEN}"}}
PRICING = {"id": "pricing", "url": f"{URL}/agents/pricing", "headers": {"X-Token": AGENT_TOKEN}}
BILLING = {"id": "billing", "url": f"{URL}/agents/billing"}
OPENAI = {
    "id": "openai",
    "api": "openai",
    "url": f"{URL}/openai/v1",
    "api-key": OPENAI_KEY,
    "models": ["*-model", "pinned-model"],
    "prices": {"*-model": {"input": 1000, "output": 1000}},
}
ANTHROPIC = {
    "id": "anthropic",
    "api": "anthropic",
    "url": f"{URL}/anthropic",
    "api-key": ANTHROPIC_KEY,
    "models": ["*-model"],
    "prices": {"small-model": {"input": 3, "output": 15, "cache-read": 0.3, "cache-write": 3.75}},
}
# It has no prices, and reports no usage. It also matches the models of `openai`, so their order matters.
UNMETERED = {"id": "local", "api": "openai", "url": f"{URL}/unmetered/v1", "models": ["local*", "*-model"]}

POLICIES = [
    {"id": "watch-exports", "tools": ["export_*"], "action": "deny", "mode": "observe"},
    {"id": "small-deletes", "tools": ["delete_*"], "when": "has(args.draft)", "action": "allow"},
    {"id": "no-deletes", "tools": ["delete_*"], "action": "deny", "message": "Open a ticket — don't delete"},
    {"id": "large-models", "planes": ["llm"], "tools": ["large-*"], "action": "require-approval"},
]

WEBHOOKS = [
    {
        "id": "ops",
        "url": f"{URL}/hooks/json",
        "secret": WEBHOOK_SECRET,
        "events": ["*_APPROVAL_REQUESTED", "MCP_TOOL_DENIED", "AUDIT_CHECKPOINT"],
    },
    {"id": "chat", "format": "slack", "url": URL + SLACK_PATH, "events": ["AGENT_SESSION_REVIVED"]},
    {
        "id": "pager",
        "format": "pagerduty",
        "url": f"{URL}/hooks/pagerduty",
        "token": PAGERDUTY_KEY,
        "events": ["*_LOOP_DETECTED"],
    },
    {
        "id": "siem",
        "format": "splunk",
        "url": f"{URL}/hooks/splunk",
        "token": SPLUNK_TOKEN,
        "events": ["*_KILLED", "A2A_HOP_*"],
    },
]

# Held calls are answered "pending" at once, so that nothing has to wait beside them.
APPROVALS = {
    "approval.required-tools": ["payment_refund"],
    "approval.required-skills": ["refund"],
    "approval.max-hold-seconds": 0,
    "approval.timeout-seconds": 3600,
}
LOOPS = {"agentic.loop-detection.match": "progress", "agentic.loop-detection.auto-kill": True}


def workspace(name: str, settings: object = None) -> dict[str, object]:
    """A workspace with one key, and an upstream on each plane."""
    return {
        "id": name,
        "settings": settings,
        "keys": [{"name": "triage", "secret": key(name)}],
        "mcp-servers": [CRM],
        "providers": [OPENAI],
        "agents": [PRICING],
    }


ACME = {
    "id": "acme",
    "settings": {**APPROVALS, **LOOPS, "pii.action": "redact", "guardrail.action": "block"},
    "keys": [
        {"name": "triage", "secret": key("acme")},
        {"name": "pricing", "secret": key("acme", "pricing"), "agent": "pricing"},
        {"name": "revoked", "secret": key("acme", "revoked")},
        {"name": "expiring", "secret": key("acme", "expiring")},
        {"name": "rotated", "secret": key("acme", "rotated-out")},
    ],
    "mcp-servers": [CRM, {"id": "closed", "url": f"{CLOSED_URL}/mcp"}],
    "providers": [OPENAI, ANTHROPIC, UNMETERED],
    "agents": [PRICING, BILLING],
    "policies": POLICIES,
    "webhooks": WEBHOOKS,
}

FLEET = {
    "workspaces": [
        ACME,
        workspace("strict", EVERY_WORKSPACE_SETTING),
        workspace("timeouts", {**APPROVALS, "approval.timeout-seconds": 1}) | {"policies": POLICIES},
        workspace("disabled", APPROVALS),
        workspace("enabled-again"),
        workspace("deleted"),
        *(workspace(name, {f"budget.{name}": cap}) for name, cap in BUDGETS.items()),
    ]
}
