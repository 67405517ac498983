"""The requests, and wrk to send them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .processes import require, run

KEY = "benchmark-workspace-key-0123456789"
SERVER = "tools"
# More than the longest cycle that loop detection looks for.
TOOLS = [f"lookup_{letter}" for letter in "abcdefg"]
HELD_TOOL = "delete_a"
PROSE = "The quick brown fox jumps over the lazy dog. "


def sized(size: int, document: Callable[[str], object]) -> str:
    """JSON of exactly `size` bytes, from a document that has a place for padding."""

    def text(padding: str) -> str:
        return json.dumps(document(padding), separators=(",", ":"))

    return text((PROSE * size)[: size - len(text(""))])


def result() -> str:
    return sized(
        1024,
        lambda text: {"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": text}]}},
    )


@dataclass(frozen=True)
class Traffic:
    sessions: int = 10_000
    body_bytes: int = 1024
    connections: int = 32
    rest: bool = False

    @property
    def path(self) -> str:
        return f"/mcp/{SERVER}/tools/call" if self.rest else f"/mcp/{SERVER}"

    def head(self) -> str:
        """Has a %-format for the session's number. Each count of sessions has ids of its own."""
        return (
            f"POST {self.path} HTTP/1.1\r\n"
            "Host: 127.0.0.1\r\n"
            f"Authorization: Bearer {KEY}\r\n"
            "Accept: application/json, text/event-stream\r\n"
            "Content-Type: application/json\r\n"
            f"Content-Length: {self.body_bytes}\r\n"
            f"X-Session-Id: {self.sessions:08d}-0000-4000-8000-%012d\r\n\r\n"
        )

    def body(self, tool: str) -> str:
        # One long string would be the easiest case for a parser.
        items = [{"id": n, "note": PROSE} for n in range(self.body_bytes // 128)]

        def call(text: str) -> object:
            params = {"name": tool, "arguments": {"query": text, "items": items}}
            return (
                params if self.rest else {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
            )

        return sized(self.body_bytes, call)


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
        *("--", first, calls, traffic.sessions, traffic.head(), *map(traffic.body, TOOLS)),
    )
    answered, errors, duration_us, median_us = map(float, output.splitlines()[-1].split())
    require(answered > 0 and errors == 0, f"requests failed:\n{output}")
    require(answered >= calls - traffic.connections - 1, f"{calls} calls took over {seconds} s:\n{output}")
    return Load(int(answered), duration_us / 1e6, median_us)
