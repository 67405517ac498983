"""One server that plays the MCP server, the model provider and the agent, and records every call."""

import json
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from benchmark.payloads import ANSWER, USAGE, stream_events

from .calls import answer_to
from .history import History

# The results of the requests that a gateway makes for itself, which are no calls.
HANDSHAKE = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "upstream", "version": "1"},
    },
    "tools/list": {"tools": []},
}


class Upstream(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, history: History) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.history = history
        # By marker. Such a call is answered only once its event is set.
        self.stalled: dict[str, threading.Event] = {}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Upstream

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        request = json.loads(body)
        found = re.search("marker-[0-9a-f]{32}", body)
        if not found:
            self.answer_handshake(request)
            return
        marker = found[0]
        self.server.history.received.append((marker, time.monotonic()))
        if marker in self.server.stalled:
            self.server.stalled[marker].wait()
        self.answer_call(request, answer_to(marker))

    def answer_handshake(self, request: Any) -> None:
        if "id" not in request:
            self.reply("", status=202)
        elif request["method"] in HANDSHAKE:
            self.reply_rpc(request, result=HANDSHAKE[request["method"]])
        else:
            self.reply_rpc(request, error={"code": -32601, "message": "Method not found"})

    def answer_call(self, request: Any, text: str) -> None:
        if self.path == "/mcp":
            self.reply_rpc(request, result={"content": [{"type": "text", "text": text}]})
        elif self.path == "/a2a":
            message = {"messageId": "2", "role": "ROLE_AGENT", "parts": [{"text": text}]}
            self.reply_rpc(request, result={"message": message})
        elif request["stream"]:
            first = {**ANSWER, "choices": [{"index": 0, "delta": {"content": text}}]}
            # The last three events are the reason for stopping, the usage and the end.
            events = [f"data: {json.dumps(first)}\n\n", *stream_events()[-3:]]
            self.reply("".join(events), content_type="text/event-stream")
        else:
            choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
            self.reply(json.dumps({**ANSWER, "choices": [choice], "usage": USAGE}))

    def reply_rpc(self, request: Any, **members: object) -> None:
        self.reply(json.dumps({"jsonrpc": "2.0", "id": request["id"], **members}))

    def reply(self, body: str, status: int = 200, content_type: str = "application/json") -> None:
        self.send_response_only(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


@contextmanager
def start_upstream(history: History) -> Iterator[Upstream]:
    with Upstream(history) as upstream:
        threading.Thread(target=upstream.serve_forever).start()
        try:
            yield upstream
        finally:
            upstream.shutdown()
