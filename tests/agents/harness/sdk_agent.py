"""An agent on the OpenAI Agents SDK, with a function tool and an MCP server. It names no session.

It takes its provider from the environment, as the SDK does by default, and prints what the model says.
"""

import argparse
import asyncio
import subprocess
from pathlib import Path

from agents import Agent, ItemHelpers, MessageOutputItem, Runner, SQLiteSession, function_tool
from agents.mcp import MCPServerStreamableHttp


@function_tool
def shell(command: str) -> str:
    """Runs a shell command."""
    ended = subprocess.run(command, shell=True, capture_output=True, text=True)
    return ended.stdout + ended.stderr


async def main(args: argparse.Namespace) -> None:
    # A later run in the same home goes on with this conversation.
    history = SQLiteSession("only", Path.home() / "history.db")
    headers = {"Authorization": f"Bearer {args.mcp_key}"}
    server = MCPServerStreamableHttp(
        {"url": args.mcp_url, "headers": headers}, client_session_timeout_seconds=60
    )
    async with server:
        agent = Agent(name="helper", model="gpt-5.4", tools=[shell], mcp_servers=[server])
        result = await Runner.run(agent, args.prompt, session=history, max_turns=20)
    for item in result.new_items:
        if isinstance(item, MessageOutputItem):
            print(ItemHelpers.text_message_output(item))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt")
parser.add_argument("--mcp-url", required=True)
parser.add_argument("--mcp-key", required=True)
asyncio.run(main(parser.parse_args()))
