"""What an agent asks of a gateway, on each of the three planes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import httpx
from benchmark.processes import require
from deploy.fleet import bearer
from deploy.machine import http

HANDSHAKE_REVISION = "2025-11-25"
STATELESS_REVISION = "2026-07-28"
CLIENT = {"name": "compatibility", "version": "1"}
# A killed session's code on each plane, in the order of `Agent.call_every_plane`.
KILLED = ["mcp_session_killed", "session_killed", "A2A_SESSION_KILLED"]
ALLOWED = ["ok", "ok", "ok"]


@dataclass(frozen=True)
class Agent:
    gateway: str
    key: str
    session: str | None = None
    # Every answer so far. The copies that the next two methods make share this list.
    answers: list[httpx.Response] = field(default_factory=list)

    def in_session(self, session: str) -> "Agent":
        return replace(self, session=session)

    def with_key(self, key: str) -> "Agent":
        return replace(self, key=key)

    def send(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> httpx.Response:
        """A body of bytes is sent as it is, and any other as JSON."""
        all_headers = {**bearer(self.key), **(headers or {})}
        if self.session:
            all_headers["X-Session-Id"] = self.session
        url = f"{self.gateway}{path}"
        if isinstance(body, bytes):
            answer = http.request(method, url, headers=all_headers, content=body)
        else:
            answer = http.request(method, url, headers=all_headers, json=body)
        self.answers.append(answer)
        return answer

    def tool(self, name: str = "lookup_invoice", server: str = "crm", **arguments: object) -> httpx.Response:
        return self.send("POST", f"/mcp/{server}/tools/call", {"name": name, "arguments": arguments})

    def chat(self, model: str = "small-model", route: str = "chat/completions") -> httpx.Response:
        body = {"model": model, "max_tokens": 10, "messages": [{"role": "user", "content": "Hello"}]}
        return self.send("POST", f"/v1/{route}", body)

    def hop(self, agent: str = "pricing", skill: str = "quote", chain: str | None = None) -> httpx.Response:
        message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "A quote, please"}]}
        headers = {"A2A-Version": "1.0", "X-A2A-Skill": skill}
        if chain:
            headers["X-Delegation-Chain"] = chain
        return self.send("POST", f"/a2a/{agent}", request("SendMessage", {"message": message}), headers)

    def call_every_plane(self) -> list[str]:
        return [code(self.tool()), code(self.chat()), code(self.hop())]

    def mcp(self, path: str, message: object, headers: Mapping[str, str] | None = None) -> httpx.Response:
        """Sends a message in MCP's own protocol. It asks for plain JSON, which is easier to read."""
        return self.send("POST", path, message, {"Accept": "application/json", **(headers or {})})

    def initialize(self, path: str) -> str:
        """Opens an MCP transport session, and returns its sealed id."""
        params = {"protocolVersion": HANDSHAKE_REVISION, "capabilities": {}, "clientInfo": CLIENT}
        return expect(self.mcp(path, request("initialize", params)), "ok").headers["Mcp-Session-Id"]

    def tool_in_transport(self, path: str, transport_session: str, name: str) -> httpx.Response:
        headers = {"Mcp-Session-Id": transport_session, "Mcp-Protocol-Version": HANDSHAKE_REVISION}
        return self.mcp(path, request("tools/call", {"name": name}), headers)

    def tool_in_rounds(self, name: str, request_state: str | None = None) -> httpx.Response:
        """One round of a call to which the server may answer with a question."""
        meta = {
            "io.modelcontextprotocol/protocolVersion": STATELESS_REVISION,
            "io.modelcontextprotocol/clientCapabilities": {},
        }
        params: dict[str, object] = {"name": name, "_meta": meta}
        if request_state:
            params["requestState"] = request_state
        headers = {"Mcp-Protocol-Version": STATELESS_REVISION, "Mcp-Method": "tools/call", "Mcp-Name": name}
        return self.mcp("/mcp/crm", request("tools/call", params), headers)


def request(method: str, params: object) -> dict[str, object]:
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def error_of(answer: httpx.Response) -> Any:
    """The `error` member of a JSON answer, or None."""
    if not answer.content or "json" not in answer.headers.get("Content-Type", ""):
        return None
    return answer.json().get("error")


def code(answer: httpx.Response) -> str:
    """The gateway's error code, wherever this plane puts it, or "ok"."""
    error = error_of(answer)
    if error is None:
        return "ok" if answer.is_success else f"HTTP {answer.status_code}"
    match error.get("data"):
        case [{"reason": str(on_a2a)}]:
            return on_a2a
        case {"code": str(on_native_mcp)}:
            return on_native_mcp
        case _:
            return str(error["code"])


def expect(answer: httpx.Response, expected_code: str) -> httpx.Response:
    problem = f"{answer.url.path} gave {code(answer)}, not {expected_code}: {answer.text}"
    require(code(answer) == expected_code, problem)
    return answer


def approval_id(answer: httpx.Response) -> str:
    """The approval that a held call was told to wait for."""
    require(code(answer).lower().endswith("approval_pending"), f"the call was not held: {answer.text}")
    error = error_of(answer)
    details = error["data"][0]["metadata"] if "data" in error else error
    return str(details["approval_id"])
