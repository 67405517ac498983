"""The requests, and wrk to send them."""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from .payloads import PROSE, sized
from .processes import require, run

# LiteLLM takes the same key, and wants this prefix.
KEY = "sk-benchmark-workspace-key-0123456789"
# More than the longest cycle that loop detection looks for.
TOOLS = [f"lookup_{letter}" for letter in "abcdefg"]
HELD_TOOL = "delete_a"
# The ids of the upstreams.
INSTANT, RECORDED, STREAMING = "instant", "recorded", "streaming"
# No two results of these are alike. The first answers at once.
VARYING, SLOW = "varying", "slow"
# calls.lua fills it with random digits.
BLANK = "#" * 12


class Route(Enum):
    NATIVE = "/mcp/{upstream}"
    REST = "/mcp/{upstream}/tools/call"
    CHAT = "/v1/chat/completions"


def model_of(upstream: str) -> str:
    return f"gpt-{upstream}"


@dataclass(frozen=True)
class Traffic:
    route: Route = Route.NATIVE
    upstream: str = INSTANT
    sessions: int = 10_000
    # Senders that run side by side each need sessions of their own.
    sender: int = 0
    body_bytes: int = 1024
    connections: int = 32
    # The mean wait of a connection between its calls.
    pause_ms: int = 0
    # The argument that the policies look at: a tool's `limit`, or a model's `max_tokens`.
    limit: int = 200
    # A key or a JWT.
    credential: str = KEY
    # Whether no two calls have the same arguments. Digests that repeat would be cheap to store.
    varies: bool = False

    @property
    def path(self) -> str:
        return self.route.value.format(upstream=self.upstream)

    def head(self) -> str:
        """Has a %-format for the session's number. Each count of sessions has ids of its own."""
        return (
            f"POST {self.path} HTTP/1.1\r\n"
            "Host: 127.0.0.1\r\n"
            f"Authorization: Bearer {self.credential}\r\n"
            "Accept: application/json, text/event-stream\r\n"
            "Content-Type: application/json\r\n"
            f"Content-Length: {self.body_bytes}\r\n"
            f"X-Session-Id: {self.sessions:08d}-{self.sender:04d}-4000-8000-%012d\r\n\r\n"
        )

    def body(self, tool: str = TOOLS[0]) -> str:
        blank = BLANK if self.varies else ""
        if self.route is Route.CHAT:
            return sized(self.body_bytes, lambda text: self._chat(text + blank))
        return sized(self.body_bytes, lambda text: self._tool_call(tool, text + blank))

    def _notes(self) -> range:
        """One long string would be the easiest case for a parser."""
        return range(self.body_bytes // 128)

    def _tool_call(self, tool: str, text: str) -> object:
        items = [{"id": n, "note": PROSE} for n in self._notes()]
        params = {"name": tool, "arguments": {"query": text, "limit": self.limit, "items": items}}
        if self.route is Route.REST:
            return params
        return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}

    def _chat(self, text: str) -> object:
        earlier = [{"role": "assistant" if n % 2 else "user", "content": PROSE} for n in self._notes()]
        messages = [*earlier, {"role": "user", "content": text}]
        request = {"model": model_of(self.upstream), "max_tokens": self.limit, "messages": messages}
        if self.upstream == STREAMING:
            return {**request, "stream": True, "stream_options": {"include_usage": True}}
        return request


@dataclass(frozen=True)
class Load:
    answered: int
    seconds: float
    median_us: float


def send(port: int, traffic: Traffic, seconds: int, first: int = 0, calls: int = 0) -> Load:
    """Sends for `seconds`, or until it has made `calls` calls if that comes first."""
    output = run(
        *("wrk", "--threads=1", f"--connections={traffic.connections}", f"--duration={seconds}s"),
        *("--timeout=10s", f"--script={Path(__file__).with_name('calls.lua')}", f"http://127.0.0.1:{port}"),
        *("--", first, calls, traffic.sessions, traffic.pause_ms, traffic.head(), *map(traffic.body, TOOLS)),
    )
    answered, errors, duration_us, median_us = map(float, output.splitlines()[-1].split())
    require(answered > 0 and errors == 0, f"requests failed:\n{output}")
    require(answered >= calls - traffic.connections - 1, f"{calls} calls took over {seconds} s:\n{output}")
    return Load(int(answered), duration_us / 1e6, median_us)
