"""The requests for the admin API's lists, and what the first page of each must hold."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .fleet import WORKSPACE
from .past_calls import (
    CALLS_PER_SESSION,
    COMMON_CODE,
    KEYS,
    RARE_CODE,
    RARE_KEY,
    RARE_SESSION,
    RARE_TOOL,
    RARE_TRACE,
    TOOLS,
    PastCalls,
)

PAGE_SIZE = 100
# The second is harder for an index, because each short part of it is in many ids.
ABSENT_TEXTS = ("nowhere", "0123456789ab")
RARE_ID_PART = RARE_SESSION[-12:]
# The name of each of these sessions begins with its state.
LIVE_STATES = ("running", "waiting", "looping", "killed")

Item = dict[str, Any]
Test = Callable[[Item], bool]


@dataclass(frozen=True)
class Query:
    path: str
    # Every item must pass it.
    test: Test = lambda _: True
    # How many items there must be. None stands for at least one.
    count: int | None = None
    # The field by which the items must descend.
    order: str | None = None

    @property
    def list_name(self) -> str:
        return self.path.partition("?")[0]

    def problem(self, items: list[Item]) -> str | None:
        if not items if self.count is None else len(items) != self.count:
            return f"{len(items)} items, not {'some' if self.count is None else self.count}"
        if strays := [item for item in items if not self.test(item)]:
            return f"an item that does not belong: {strays[0]}"
        values = [item[self.order] or 0 for item in items] if self.order else []
        return None if values == sorted(values, reverse=True) else f"no order by {self.order}"


def has(field: str, value: object) -> Test:
    return lambda item: bool(item.get(field) == value)


def contains(field: str, part: str) -> Test:
    return lambda item: part in item[field]


def between(field: str, earliest: str, latest: str) -> Test:
    """Compares whole seconds, because the API leaves out a fraction's last zeros."""
    return lambda item: bool(earliest[:19] <= item[field][:19] <= latest[:19])


def sessions() -> Iterator[Query]:
    # First, because these sessions soon go idle.
    yield Query(
        "sessions?state=running",
        lambda item: item["sessionId"].startswith("running") or item["refusedCount"] > 0,
    )
    for state in LIVE_STATES[1:]:
        yield Query(f"sessions?state={state}", contains("sessionId", state))
    yield Query("sessions?state=idle", has("active", True), PAGE_SIZE)
    yield Query("sessions", count=PAGE_SIZE)
    yield Query(f"sessions?workspace_id={WORKSPACE}", count=PAGE_SIZE)
    yield Query("sessions?sort=lastSeen", count=PAGE_SIZE)
    for sort, field in {"calls": "callCount", "errors": "errorCount", "cost": "costUsd"}.items():
        yield Query(f"sessions?sort={sort}", count=PAGE_SIZE, order=field)
    yield Query("sessions?active=false", has("active", False))
    yield Query("sessions?plane=llm", contains("planes", "llm"), PAGE_SIZE)
    yield Query("sessions?plane=a2a", count=0)
    yield Query(f"sessions?key_name={KEYS[0]}", contains("keyNames", KEYS[0]))
    yield Query(f"sessions?key_name={RARE_KEY}", has("sessionId", RARE_SESSION), 1)
    yield Query(f"sessions?search={RARE_ID_PART}", has("sessionId", RARE_SESSION), 1)
    for common in ("a1", "-4a"):
        yield Query(f"sessions?search={common}", contains("sessionId", common))
    for absent in ABSENT_TEXTS:
        yield Query(f"sessions?search={absent}", count=0)


def calls(past: PastCalls, earliest: str, latest: str) -> Iterator[Query]:
    server, tool = TOOLS[0]
    in_rare_session, is_rare_call = has("sessionId", RARE_SESSION), has("toolName", RARE_TOOL)
    yield Query("calls", count=PAGE_SIZE)
    yield Query(f"calls?workspace_id={WORKSPACE}", count=PAGE_SIZE)
    yield Query("calls?plane=llm", has("plane", "llm"), PAGE_SIZE)
    yield Query("mcp/tool-calls", has("plane", "mcp"), PAGE_SIZE)
    yield Query("llm/calls", has("plane", "llm"), PAGE_SIZE)
    yield Query("a2a/hops", count=0)
    yield Query("local/tool-calls", count=0)
    yield Query(f"calls?session_id={RARE_SESSION}", in_rare_session, CALLS_PER_SESSION)
    yield Query(f"calls?tool_name={tool}", has("toolName", tool))
    yield Query(f"calls?tool_name={RARE_TOOL}", is_rare_call, 1)
    yield Query(f"calls?server_id={server}", has("serverId", server), PAGE_SIZE)
    yield Query(f"calls?server_id={ABSENT_TEXTS[0]}", count=0)
    yield Query(f"calls?key_name={KEYS[0]}", has("keyName", KEYS[0]), PAGE_SIZE)
    yield Query(f"calls?key_name={RARE_KEY}", in_rare_session, CALLS_PER_SESSION)
    for outcome in ("success", "error", "refused"):
        yield Query(f"calls?outcome={outcome}", has("outcome", outcome))
    for outcome in ("unknown", "running", "blocked"):
        yield Query(f"calls?outcome={outcome}", count=0)
    yield Query(f"calls?code={COMMON_CODE}", has("code", COMMON_CODE))
    yield Query(f"calls?code={RARE_CODE}", in_rare_session, 1)
    yield Query(f"calls?from={earliest}&to={latest}", between("timestamp", earliest, latest), PAGE_SIZE)
    yield Query("calls?search=invoice", contains("toolName", "invoice"), PAGE_SIZE)
    for text in (RARE_TOOL[-8:], past.rare_call_id, RARE_TRACE):
        yield Query(f"calls?search={text}", is_rare_call, 1)
    for text in (RARE_ID_PART, RARE_KEY[-7:]):
        yield Query(f"calls?search={text}", in_rare_session, CALLS_PER_SESSION)
    for absent in ABSENT_TEXTS:
        yield Query(f"calls?search={absent}", count=0)


def events(earliest: str, latest: str) -> Iterator[Query]:
    path = "audit/events"
    yield Query(path, count=PAGE_SIZE)
    yield Query(f"{path}?workspace_id={WORKSPACE}", has("workspaceId", WORKSPACE), PAGE_SIZE)
    yield Query(f"{path}?type=MCP_TOOL_RESULT", has("type", "MCP_TOOL_RESULT"), PAGE_SIZE)
    yield Query(f"{path}?type=MCP_TOOL_DENIED", has("type", "MCP_TOOL_DENIED"))
    yield Query(f"{path}?type=WORKSPACE_CREATED", has("type", "WORKSPACE_CREATED"), 1)
    yield Query(f"{path}?kind=calls", count=PAGE_SIZE)
    yield Query(f"{path}?kind=kills", contains("type", "KILL"))
    yield Query(f"{path}?kind=content", count=0)
    # One of its calls was refused, and so has no result.
    yield Query(f"{path}?session_id={RARE_SESSION}", has("keyName", RARE_KEY), 2 * CALLS_PER_SESSION - 1)
    yield Query(f"{path}?actor=owner", has("actor", "owner"))
    yield Query(f"{path}?actor={ABSENT_TEXTS[0]}", count=0)
    yield Query(f"{path}?from={earliest}&to={latest}", between("timestamp", earliest, latest), PAGE_SIZE)


def others() -> Iterator[Query]:
    yield Query("usage", lambda item: item["costUsd"] > 0)
    yield Query("usage?group_by=day", lambda item: item["day"] is not None)
    yield Query(f"usage?session_id={RARE_SESSION}", has("keyName", RARE_KEY))
    yield Query("approvals", contains("sessionId", "waiting"))
    yield Query("approvals?status=pending", has("status", "pending"))
    yield Query(f"approvals?search={ABSENT_TEXTS[0]}", count=0)
    yield Query(f"workspaces/{WORKSPACE}/budgets")
    yield Query("activity", count=60)


def queries(past: PastCalls, calls_so_far: int) -> list[Query]:
    """The range of times that they ask for is in the middle of the calls so far."""
    earliest, latest = past.time_of(calls_so_far * 4 // 10), past.time_of(calls_so_far * 6 // 10)
    return [*sessions(), *calls(past, earliest, latest), *events(earliest, latest), *others()]
