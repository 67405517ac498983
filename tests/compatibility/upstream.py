"""One stand-in for every MCP server, model provider, agent and webhook receiver. It keeps what it is sent."""

import errno
import json
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from benchmark.processes import wait_for

# A recording has these URLs sealed inside it, so they can never change.
HOST = "127.19.47.36"
PORT = 19473
CLOSED_PORT = 19474
URL = f"http://{HOST}:{PORT}"
CLOSED_URL = f"http://{HOST}:{CLOSED_PORT}"

SERVER_SESSION = "the-session-of-the-server"
SERVER_STATE = "the-state-of-the-server"
OPENAI_USAGE = {"prompt_tokens": 100, "completion_tokens": 100, "total_tokens": 200}
ANTHROPIC_USAGE = {
    "input_tokens": 10,
    "output_tokens": 20,
    "cache_read_input_tokens": 30,
    "cache_creation_input_tokens": 40,
}


@dataclass(frozen=True)
class Request:
    path: str
    # The names are in lower case.
    headers: dict[str, str]
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


@dataclass(frozen=True)
class Reply:
    status: int = 200
    body: object = None
    headers: tuple[tuple[str, str], ...] = ()


class Upstream:
    def __init__(self) -> None:
        self.requests: list[Request] = []
        # By path. Other webhooks get a 200.
        self.webhook_replies: dict[str, Reply] = {}
        self.stopping = threading.Event()

    def received(self, path: str) -> list[Request]:
        """The requests whose path starts with `path`, oldest first."""
        return [request for request in self.requests if request.path.startswith(path)]

    def reply(self, request: Request) -> Reply:
        path = request.path.partition("?")[0]
        # A gateway listens to its MCP sessions, and ends them, at times of its own choosing.
        if path == "/mcp" and not request.body:
            return Reply(405)
        self.requests.append(request)
        if path.startswith("/hooks/"):
            return self.webhook_replies.get(path, Reply())
        if path == "/mcp":
            return self._reply_as_mcp_server(request.json())
        if path.endswith("/agent-card.json"):
            return Reply(body={"name": "Agent", "url": URL, "skills": [{"id": "quote"}]})
        if path.startswith("/agents/"):
            message = {"messageId": "2", "role": "ROLE_AGENT", "parts": [{"text": "120 USD"}]}
            return result(request.json(), {"message": message})
        if path.endswith("/models"):
            return Reply(body={"object": "list", "data": []})
        if path.startswith("/openai/"):
            return Reply(body={"choices": [], "usage": OPENAI_USAGE})
        if path.startswith("/anthropic/"):
            return Reply(body={"type": "message", "content": [], "usage": ANTHROPIC_USAGE})
        if path.startswith("/unmetered/"):
            return Reply(body={"choices": []})
        return Reply(405)

    def _reply_as_mcp_server(self, message: Any) -> Reply:
        if "id" not in message:
            return Reply(202)
        params = message.get("params", {})
        match message["method"], params.get("name"):
            case "initialize", _:
                hello = {
                    "protocolVersion": params["protocolVersion"],
                    "capabilities": {"tools": {}},
                    "serverInfo": {"name": "crm", "version": "1"},
                }
                return Reply(200, result(message, hello).body, (("Mcp-Session-Id", SERVER_SESSION),))
            case "tools/list", _:
                tool = {"name": "lookup_invoice", "inputSchema": {"type": "object"}}
                return result(message, {"tools": [tool]})
            case "tools/call", "never_answer":
                self.stopping.wait()
                return Reply(500)
            case "tools/call", "crash":
                return Reply(500)
            case "tools/call", "ask_first" if "requestState" not in params:
                return result(message, {"resultType": "input_required", "requestState": SERVER_STATE})
            case "tools/call", name:
                content = [{"type": "text", "text": "Done"}]
                return result(message, {"content": content, "isError": name == "fail"})
            case _:
                error = {"code": -32601, "message": "Method not found"}
                return Reply(body={"jsonrpc": "2.0", "id": message["id"], "error": error})


def result(message: Any, value: object) -> Reply:
    return Reply(body={"jsonrpc": "2.0", "id": message["id"], "result": value})


def handler_for(upstream: Upstream) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        def answer(self) -> None:
            headers = {name.lower(): value for name, value in self.headers.items()}
            body = self.rfile.read(int(headers.get("content-length", 0)))
            reply = upstream.reply(Request(self.path, headers, body))
            text = b"" if reply.body is None else json.dumps(reply.body).encode()
            # The gateway may have been killed meanwhile.
            with suppress(ConnectionError):
                self.send_response_only(reply.status)
                for name, value in reply.headers:
                    self.send_header(name, value)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(text)))
                self.end_headers()
                self.wfile.write(text)

        do_GET = do_POST = do_DELETE = answer

    return Handler


@contextmanager
def serve_upstream() -> Iterator[Upstream]:
    """The address is fixed, so two runs on one machine take turns."""
    upstream = Upstream()
    with ExitStack() as cleanup:
        # It never listens, so it refuses connections. It is also the lock: only one run can bind it.
        closed = cleanup.enter_context(socket.socket())
        wait_for(f"{CLOSED_URL} to be free", lambda: try_to_bind(closed), seconds=300)
        server = cleanup.enter_context(ThreadingHTTPServer((HOST, PORT), handler_for(upstream)))
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        cleanup.callback(server.shutdown)
        cleanup.callback(upstream.stopping.set)
        yield upstream


def try_to_bind(closed: socket.socket) -> bool:
    try:
        closed.bind((HOST, CLOSED_PORT))
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True
