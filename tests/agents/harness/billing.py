"""An MCP server with one tool, which keeps the calls that it ran."""

from typing import Any

from .server import Reply, Request, json_reply

SERVER = "billing"
TOOL = "issue_refund"
RESULT = "The refund was issued."
LISTING = {
    "name": TOOL,
    "description": "Refunds an invoice.",
    "inputSchema": {"type": "object", "properties": {"invoice": {"type": "string"}}, "required": ["invoice"]},
}


class Billing:
    def __init__(self) -> None:
        # The invoices, in the order of the calls.
        self.refunded: list[str] = []

    def reply(self, request: Request) -> Reply:
        if request.method != "POST":
            return Reply(405)
        message = request.json()
        if "id" not in message:
            return Reply(202)
        answer = self._answer(message["method"], message.get("params"))
        return json_reply({"jsonrpc": "2.0", "id": message["id"], **answer})

    def _answer(self, method: str, params: Any) -> dict[str, object]:
        match method:
            case "initialize":
                hello = {"capabilities": {"tools": {}}, "serverInfo": {"name": SERVER, "version": "1"}}
                return {"result": {"protocolVersion": params["protocolVersion"], **hello}}
            case "tools/list":
                return {"result": {"tools": [LISTING]}}
            case "tools/call" if params["name"] == TOOL:
                self.refunded.append(params["arguments"]["invoice"])
                return {"result": {"content": [{"type": "text", "text": RESULT}]}}
            case _:
                return {"error": {"code": -32601, "message": "Method not found"}}
