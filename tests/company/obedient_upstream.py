"""An upstream whose model makes any tool call that it is asked for, and whose MCP server has more to it."""

import json
import threading
from typing import Any

import httpx
from compatibility.agent import STATELESS_REVISION, Agent
from compatibility.upstream import OPENAI_USAGE, Reply, Request, handler_for, result

from .fleet import CountingUpstream, Fleet, serve_http

MODEL = "obedient-model"


class ObedientUpstream(CountingUpstream):
    """The model is under /obedient/v1. The MCP server speaks the stateless revision at /mcp?stateless."""

    def __init__(self) -> None:
        super().__init__()
        self.listed_tool = "lookup_invoice"
        # A tool whose name ends in `slow` runs until this is set.
        self.may_finish = threading.Event()

    def provider(self, provider_id: str = "models") -> dict[str, object]:
        return {"id": provider_id, "api": "openai", "url": f"{self.url}/obedient/v1", "models": ["*"]}

    def reply(self, request: Request) -> Reply:
        usual_reply = super().reply(request)
        if request.path == "/obedient/v1/chat/completions":
            return Reply(body=completion(request.json()))
        if not request.path.startswith("/mcp") or not request.body:
            return usual_reply

        message = request.json()
        if message["method"] == "server/discover" and request.path.endswith("?stateless"):
            return result(message, {"supportedVersions": [STATELESS_REVISION], "capabilities": {"tools": {}}})
        if message["method"] == "tools/list":
            return result(message, {"tools": [{"name": self.listed_tool, "inputSchema": {"type": "object"}}]})
        if message["method"] == "tools/call" and message["params"]["name"].endswith("slow"):
            self.may_finish.wait()
        return usual_reply


def completion(request: Any) -> dict[str, object]:
    wish = json.loads(request["messages"][-1]["content"])
    function = {"name": wish["tool"], "arguments": json.dumps(wish["arguments"])}
    message = {
        "role": "assistant",
        "tool_calls": [{"id": "call_1", "type": "function", "function": function}],
    }
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls"}
    return {"id": "1", "object": "chat.completion", "choices": [choice], "usage": OPENAI_USAGE}


def add_obedient_upstream(fleet: Fleet) -> ObedientUpstream:
    upstream = ObedientUpstream()
    upstream.port = serve_http(handler_for(upstream), fleet.cleanup)
    upstream.url = f"http://127.0.0.1:{upstream.port}"
    fleet.cleanup.callback(upstream.may_finish.set)
    return upstream


def ask_for_local_call(agent: Agent, tool: str, arguments: object, model: str = MODEL) -> httpx.Response:
    wish = json.dumps({"tool": tool, "arguments": arguments})
    body = {
        "model": model,
        "max_tokens": 100,
        "messages": [{"role": "user", "content": wish}],
        "tools": [{"type": "function", "function": {"name": tool}}],
    }
    return agent.send("POST", "/v1/chat/completions", body)
