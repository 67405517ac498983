"""The kinds of thing that a recorded database must hold, so that the tests on it mean something."""

from collections.abc import Iterator

from .postgres import Postgres

PLANES = ["mcp", "llm", "a2a"]
ROLES = ["owner", "policy-admin", "admin", "developer", "reviewer", "viewer"]
VOID_CAUSES = ["session_killed", "key_revoked", "workspace_disabled", "database_restored"]


def each(column: str, values: list[str]) -> list[str]:
    return [f"{column} = '{value}'" for value in values]


def both(condition: str) -> list[str]:
    return [condition, f"NOT ({condition})"]


# For each table, conditions that some row must meet.
KINDS = {
    "deployment": ["epoch > 1 AND settings <> '{}'"],
    "workspaces": [*both("disabled"), *both("settings = '{}'"), *both("policies = '[]'")],
    "api_keys": [*both("revoked_at IS NULL"), "workspace_id NOT IN (SELECT id FROM workspaces)"],
    "upstreams": [*each("plane", PLANES), *both("confined"), "url LIKE '%?***'", "header_names <> '{}'"],
    "revocations": [
        *each("entry->>'kind'", ["session", "key", "workspace"]),
        *each("entry->>'disabled'", ["true", "false"]),
        *each("entry->'kill'->>'source'", ["operator", "auto"]),
        *both("entry->>'generation' = '1' AND entry->'kill' = 'null'"),
    ],
    "list_stamps": [],
    "gateways": both("has_left"),
    "sessions": [f"'{plane}' = ANY (planes)" for plane in PLANES] + ["cost > 0", "unpriced_count > 0"],
    "kills": [*each("source", ["operator", "auto"]), *both("isfinite(ends_at)")],
    "approvals": [
        *each("plane", PLANES),
        *each("status", ["pending", "approved", "denied", "timed_out", "voided"]),
        *each("channel", ["api", "console", "link", "timeout", "containment"]),
        *each("voided_by", VOID_CAUSES),
        *each("status = 'timed_out' AND default_action", ["approve", "deny"]),
        "is_cancelled",
    ],
    "calls": [
        *each("plane", PLANES),
        *each("outcome", ["success", "error", "not_sent", "unknown", "refused"]),
        "outcome IS NULL",
        "session_id IS NULL",
    ],
    "usage": ["session_id = ''", "unpriced_calls > 0", "estimated_calls > 0", "cache_write_tokens > 0"],
    "spend": ["cost > 0"],
    "shipments": ["stored_bytes > 0"],
    "audit_chains": [*each("chain", ["main", "a2a"]), "workspace_id = '_platform'"],
    "audit_records": [*each("chain", ["main", "a2a"]), "type = 'AUDIT_GAP'"],
    "webhooks": [*each("format", ["json", "slack", "pagerduty", "splunk"]), *both("confined")],
    "webhook_deliveries": [
        *each("status", ["pending", "delivered", "failed"]),
        *each("type", ["AUDIT_CHECKPOINT", "WEBHOOK_TEST"]),
        "repeats > 0",
    ],
    "principals": [*each("role", ROLES), *both("is_user")],
    # Only `arrestor dev` makes sign-in links, so its recording has that kind.
    "sign_ins": ["NOT is_link"],
    "activity": ["refused > 0", "untracked > 0"],
}

COLUMNS = """
    SELECT table_name, column_name FROM information_schema.columns
    WHERE table_schema = 'public' AND table_name <> '_sqlx_migrations'"""


def missing_kinds(postgres: Postgres) -> list[str]:
    queries = (
        f"SELECT $kind${kind}$kind$ WHERE NOT EXISTS (SELECT FROM {kind});" for kind in kinds(postgres)
    )
    return postgres.sql("\n".join(queries))


def kinds(postgres: Postgres) -> Iterator[str]:
    for table, conditions in KINDS.items():
        yield from (f"{table} WHERE {condition}" for condition in conditions)
    # Also a value in every column of every table, including those that the list above forgets.
    for row in postgres.sql(COLUMNS):
        table, column = row.split("|")
        yield f'{table} WHERE "{column}" IS NOT NULL'
