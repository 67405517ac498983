"""An MCP server on the official SDK (1.x or 2.x) that records every tool it really runs."""

import argparse
import json
from importlib.metadata import version
from typing import Annotated

from pydantic import Field

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--record", required=True, metavar="FILE", help="gains one JSON line per execution")
parser.add_argument("--json-response", action="store_true", help="answer with JSON instead of SSE")
args = parser.parse_args()

SDK_1 = version("mcp").startswith("1.")
http = {"host": "127.0.0.1", "port": args.port, "json_response": args.json_response}

# The HTTP settings moved from the constructor to run() in 2.x.
if SDK_1:
    from mcp.server.fastmcp import FastMCP

    server, run_options = FastMCP("billing", log_level="WARNING", **http), {}
else:
    from mcp.server.mcpserver import MCPServer

    server, run_options = MCPServer("billing", log_level="WARNING"), http


def record(tool: str, **arguments: object) -> None:
    with open(args.record, "a", encoding="utf-8") as file:
        file.write(json.dumps({"tool": tool, "arguments": arguments}) + "\n")


@server.tool()
def lookup_invoice(invoice_id: str) -> str:
    """Look up an invoice."""
    record("lookup_invoice", invoice_id=invoice_id)
    return f"invoice {invoice_id} is paid"


@server.tool()
def payment_refund(invoice_id: str, amount: int) -> str:
    """Refund an invoice."""
    record("payment_refund", invoice_id=invoice_id, amount=amount)
    return f"refunded {amount} on invoice {invoice_id}"


@server.tool()
def fail() -> str:
    """Always fail."""
    record("fail")
    raise RuntimeError("this tool always fails")


if not SDK_1:

    @server.tool()
    def regional(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
        """Return the region, which 2026-07-28 clients repeat in an Mcp-Param-Region header."""
        record("regional", region=region)
        return region


server.run("streamable-http", **run_options)
