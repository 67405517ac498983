"""An MCP server on the official SDK (1.x or 2.x) that records every tool it really runs."""

import argparse
import asyncio
import json
from collections import Counter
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
    from mcp.server.fastmcp import Context, FastMCP

    server, run_options = FastMCP("billing", log_level="WARNING", **http), {}
else:
    from mcp.server.mcpserver import Context, MCPServer
    from mcp.types import ElicitRequest, ElicitRequestFormParams, InputRequiredResult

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


@server.tool()
async def count(to: int, ctx: Context) -> str:
    """Count, reporting each step as progress."""
    record("count", to=to)
    for step in range(1, to + 1):
        await ctx.report_progress(step, to)
        await asyncio.sleep(0.02)  # Some clients drop progress that arrives together with the result.
    return f"counted to {to}"


@server.tool()
async def linger() -> str:
    """Run until the call is cancelled, and record that too."""
    record("linger")
    try:
        return await asyncio.Future[str]()
    finally:
        record("cancelled")


tallies: Counter[str | None] = Counter()


@server.tool()
async def tally(ctx: Context) -> str:
    """Count the calls in this transport session. Callers without one (2026-07-28) share a count."""
    record("tally")
    session = ctx.request_context.request.headers.get("mcp-session-id")
    tallies[session] += 1
    return str(tallies[session])


if not SDK_1:

    @server.tool()
    def regional(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
        """Return the region, which 2026-07-28 clients repeat in an Mcp-Param-Region header."""
        record("regional", region=region)
        return region

    @server.tool()
    def confirm_delete(path: str, ctx: Context, rounds: int = 1) -> str | InputRequiredResult:
        """Delete a path. On 2026-07-28, first ask for confirmation `rounds` times."""
        asked = int(ctx.request_state or 0)
        if ctx.protocol_version == "2026-07-28" and asked < rounds:
            form = {"type": "object", "properties": {"ok": {"type": "boolean"}}}
            ask = ElicitRequestFormParams(message=f"Delete {path}?", requested_schema=form)
            return InputRequiredResult(
                input_requests={"confirm": ElicitRequest(params=ask)}, request_state=str(asked + 1)
            )
        record("confirm_delete", path=path)
        return f"deleted {path}"


server.run("streamable-http", **run_options)
