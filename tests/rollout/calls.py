"""What agents send on each route, and how they read the answers."""

import json
from dataclasses import dataclass, field
from enum import Enum

from benchmark.client import new_name

from .workspaces import HELD_NAME, MAIN, MODEL

# Verdicts. A refusal's is its error code, without the parts that differ between planes.
SERVED = "served"
KILLED = "session_killed"
LOOPING = "loop_detected"
PENDING = "approval_pending"
OVER_BUDGET = "budget_exceeded"


class Route(Enum):
    REST_TOOL = "tool call by REST"
    NATIVE_TOOL = "tool call by MCP"
    CHAT = "model call"
    CHAT_STREAM = "streamed model call"
    HOP = "hop"


ONE_ROUTE_PER_PLANE = (Route.REST_TOOL, Route.CHAT, Route.HOP)


class Kind(Enum):
    ORDINARY = "ordinary"
    # It needs an approval.
    HELD = "held"
    # It repeats the tool of the session's last call.
    REPEATED = "repeated"


@dataclass(frozen=True)
class Call:
    """One thing that an agent wants done. A retry sends the same call again."""

    route: Route
    session: str
    kind: Kind = Kind.ORDINARY
    workspace: str = MAIN
    # It is in the body, so that the upstream can tell which call it was sent.
    marker: str = field(default_factory=lambda: f"marker-{new_name()}")

    @property
    def name(self) -> str:
        """Its tool or skill. An ordinary call has one of its own, so that no loop rule fires."""
        return {Kind.ORDINARY: self.marker, Kind.HELD: HELD_NAME, Kind.REPEATED: "lookup"}[self.kind]

    def path_and_body(self) -> tuple[str, object]:
        tool = {"name": self.name, "arguments": {"text": self.marker}}
        if self.route is Route.REST_TOOL:
            return "/mcp/tools/tools/call", tool
        if self.route is Route.NATIVE_TOOL:
            return "/mcp/tools", {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": tool}
        if self.route is Route.HOP:
            message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": self.marker}]}
            params = {"message": message, "metadata": {"skillId": self.name}}
            return "/a2a/peer", {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params}
        return "/v1/chat/completions", {
            "model": HELD_NAME if self.kind is Kind.HELD else MODEL,
            "messages": [{"role": "user", "content": self.marker}],
            "stream": self.route is Route.CHAT_STREAM,
        }

    def verdict(self, status: int, text: str) -> str:
        """A 200 counts as served only if it brings the upstream's whole answer to this very call."""
        is_whole = self.route is not Route.CHAT_STREAM or text.rstrip().endswith("[DONE]")
        if status == 200 and answer_to(self.marker) in text and is_whole:
            return SERVED
        try:
            return error_code(text).lower().removeprefix("mcp_").removeprefix("a2a_").removeprefix("agent_")
        except (ValueError, LookupError, TypeError):
            return f"unreadable answer {status} {text[:200]!r}"


def answer_to(marker: str) -> str:
    return f"done with {marker}"


def error_code(text: str) -> str:
    """docs/errors.md has the three forms."""
    error = json.loads(text)["error"]
    if isinstance(error["code"], str):
        return error["code"]
    if isinstance(error["data"], list):
        return str(error["data"][0]["reason"])
    return str(error["data"]["code"])
