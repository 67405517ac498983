"""Reads all that the admin API shows of a database, and compares it with what a release showed."""

import base64
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from .admin import Admin
from .recording import lines

WHOLE = "limit=1000"
LISTS = ["workspaces", "tokens", "users", "fleet", "sessions", "approvals", "audit/events", "usage"]
CALL_LISTS = ["mcp/tool-calls", "llm/calls", "a2a/hops"]
# Each of these reads through an index or a summary that a migration could leave wrong.
QUERIES = [
    "sessions?active=false",
    "sessions?sort=cost&plane=llm",
    "approvals?status=pending",
    "usage?group_by=workspace,day,session,key,model",
    "mcp/tool-calls?tool_name=payment_refund",
    "audit/events?type=AGENT_SESSION_KILLED",
    "audit/events?session_id=killed-for-good",
]
OTHERS = ["activity", "approvals/export", "config/export", "revocations"]
# Each start of Flightdeck makes a new version of the configuration.
GROWS_AT_EACH_START = "configurationLag"
RESOURCES = {
    "keys": "name",
    "mcp-servers": "id",
    "providers": "id",
    "agents": "id",
    "policies": "id",
    "webhooks": "id",
}


def paths(admin: Admin) -> Iterator[str]:
    """The requests that between them show everything."""
    yield from (f"{path}?{WHOLE}" for path in LISTS + CALL_LISTS)
    yield from (f"{query}&{WHOLE}" for query in QUERIES)
    yield from OTHERS
    # A client may be between two pages at the moment of an upgrade.
    cursor = admin.get("sessions?limit=1")["nextCursor"]
    yield f"sessions?{WHOLE}&cursor={quote(cursor, safe='')}"

    for workspace in admin.items("workspaces"):
        yield from workspace_paths(admin, f"workspaces/{workspace['id']}")
    for session in admin.items("sessions"):
        path = f"sessions/{quote(session['sessionId'], safe='')}"
        yield f"{path}?workspace_id={session['workspaceId']}"
        yield f"{path}/export?workspace_id={session['workspaceId']}"
    for approval in admin.items("approvals"):
        yield f"approvals/{approval['id']}"


def workspace_paths(admin: Admin, workspace: str) -> Iterator[str]:
    yield workspace
    yield f"{workspace}/settings"
    for kind, name_field in RESOURCES.items():
        yield f"{workspace}/{kind}"
        # One of each is enough to try the route that shows a single one.
        for item in admin.items(f"{workspace}/{kind}")[-1:]:
            if not item.get("revokedAt"):
                yield f"{workspace}/{kind}/{item[name_field]}"
    for webhook in admin.items(f"{workspace}/webhooks"):
        yield f"{workspace}/webhooks/{webhook['id']}/deliveries?{WHOLE}"


def read(admin: Admin, path: str) -> Any:
    """The answer, without the parts that depend on the moment of asking."""
    text = admin.send("GET", path).text
    if path == "approvals/export":
        return [json.loads(line) for line in lines(text)]
    answer = json.loads(text)
    if path == "activity":
        # It lists the last 60 minutes, whenever it is asked.
        return [minute for minute in answer["items"] if minute["calls"]]
    if path == "revocations":
        signed = json.loads(base64.b64decode(answer["payload"]))
        del signed["issuedAt"]
        return signed
    return answer


def read_all(admin: Admin) -> dict[str, Any]:
    return {path: read(admin, path) for path in paths(admin)}


def as_text(answers: dict[str, Any]) -> str:
    """JSON with one answer to a line, which is small and can still be searched."""
    members = (f"{json.dumps(path)}:{json.dumps(it, separators=(',', ':'))}" for path, it in answers.items())
    return "{\n" + ",\n".join(members) + "\n}\n"


def changed_answers(admin: Admin, recorded: dict[str, Any]) -> list[str]:
    """Asks every recorded question again."""
    return [change for path in recorded for change in changes(recorded[path], read(admin, path), path)]


def changes(old: Any, new: Any, place: str = "") -> Iterator[str]:
    """Every value of `old` that `new` has lost or changed. An object may gain fields, but a list no items."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old:
            if name not in new:
                yield f"{place} .{name} is gone"
            elif name != GROWS_AT_EACH_START:
                yield from changes(old[name], new[name], f"{place} .{name}")
    elif isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            yield f"{place} had {len(old)} items, and has {len(new)}"
            return
        for index, item in enumerate(old):
            yield from changes(item, new[index], f"{place} [{index}]")
    # In Python, True equals 1.
    elif old != new or isinstance(old, bool) != isinstance(new, bool):
        yield f"{place} was {old!r}, and is {new!r}"
