"""One client on the official MCP SDK (1.x or 2.x), driven by JSON lines.

Prints {"protocolVersion", "tools", "held"}, then answers each {"name", "arguments"} on stdin with
{"result"} or {"error"}. Any other failure ends the process, as it would end an agent.
A call with "progress": true also prints each notification as {"progress"} when it arrives.
It authenticates with --key, or signs in with --login at whichever provider the server names.
"""

import argparse
import asyncio
import json
import sys
from contextlib import asynccontextmanager
from importlib.metadata import version

from mcp.client.streamable_http import streamable_http_client
from mcp_sign_in import sign_in_as

SDK_1 = version("mcp").startswith("1.")

if SDK_1:
    from httpx import AsyncClient, Timeout
    from mcp import ClientSession
    from mcp import McpError as MCPError
else:
    from httpx2 import AsyncClient, Timeout
    from mcp import Client, MCPError


@asynccontextmanager
async def connect(transport, era):
    """Yield a client and the protocol version that it negotiated."""
    if SDK_1:
        async with transport as (read, write, _), ClientSession(read, write) as client:
            yield client, (await client.initialize()).protocolVersion
    else:
        async with Client(transport, mode="auto" if era == "auto" else "legacy") as client:
            yield client, client.protocol_version


def emit(**message):
    print(json.dumps(message), flush=True)


async def emit_progress(progress, total, message):
    emit(progress={"progress": progress, "total": total, "message": message})


async def list_tools(client):
    tools, cursor = [], None
    while True:
        # Dumped, because the two versions name their attributes differently.
        page = (await client.list_tools(cursor=cursor)).model_dump(by_alias=True)
        tools += page["tools"]
        if (cursor := page["nextCursor"]) is None:  # An empty string is a real cursor.
            return tools


def is_held(tool):
    return (tool["_meta"] or {}).get("dvara/approval_required") is True


async def main(args):
    headers = {"Authorization": f"Bearer {args.key}"} if args.key else {}
    auth = sign_in_as(args.login, args.url) if args.login else None
    if args.session:
        headers["X-Session-Id"] = args.session
    async with (
        # The SDK's own timeouts. Without trust_env, a proxy setting cannot divert loopback calls.
        AsyncClient(headers=headers, auth=auth, timeout=Timeout(30, read=300), trust_env=False) as http,
        connect(streamable_http_client(args.url, http_client=http), args.era) as (client, protocol),
    ):
        tools = await list_tools(client)
        held = [tool["name"] for tool in tools if is_held(tool)]
        emit(protocolVersion=protocol, tools=[tool["name"] for tool in tools], held=held)
        # Read in a thread, so that the SDK keeps serving its streams between calls.
        while line := await asyncio.to_thread(sys.stdin.buffer.readline):
            call = json.loads(line)
            report = emit_progress if call.get("progress") else None
            try:
                result = await client.call_tool(call["name"], call.get("arguments"), progress_callback=report)
            except MCPError as refusal:
                emit(error=refusal.error.model_dump(mode="json"))
            else:
                emit(result=result.model_dump(mode="json", by_alias=True, exclude_unset=True))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url")
credentials = parser.add_mutually_exclusive_group(required=True)
credentials.add_argument("--key")
credentials.add_argument("--login", metavar="NAME")
parser.add_argument("--session")
eras = ["handshake"] if SDK_1 else ["auto", "handshake"]
parser.add_argument("--era", choices=eras, default=eras[0])
asyncio.run(main(parser.parse_args()))
