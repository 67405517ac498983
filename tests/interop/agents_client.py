"""An agent on the OpenAI Agents SDK, with one MCP server and a scripted model, driven by JSON lines.

For each {"name", "arguments", "times"} on stdin, runs an agent whose model asks for that tool once a
turn. Answers {"outputs"}, the text that the model read after each call, or {"error"} if the run fails.
"""

import argparse
import asyncio
import json
import os
import sys
from typing import Any

from agents import Agent, Runner, set_tracing_disabled
from agents.mcp import MCPServerStreamableHttp
from agents.testing import ModelCall, ScriptedModel, assistant_message, function_call

Json = dict[str, Any]


def newest_output(model_call: ModelCall) -> str:
    output = model_call.input[-1]["output"]
    # A tool's result is a list of parts, and the SDK's own report of a failure is a string.
    return output if isinstance(output, str) else "".join(part["text"] for part in output)


async def run_agent(args: argparse.Namespace, call: Json) -> list[str]:
    steps = [
        [function_call(call["name"], call.get("arguments", {}), call_id=f"call_{turn}")]
        for turn in range(call.get("times", 1))
    ]
    steps.append([assistant_message("done")])
    model = ScriptedModel(steps)
    headers = {"Authorization": f"Bearer {args.key}"}
    if args.session:
        headers["X-Session-Id"] = args.session
    async with MCPServerStreamableHttp({"url": args.url, "headers": headers}) as server:
        await Runner.run(
            Agent(name="scripted", model=model, mcp_servers=[server]), "go", max_turns=len(steps)
        )
    return [newest_output(model_call) for model_call in model.calls[1:]]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url")
parser.add_argument("--key", required=True)
parser.add_argument("--session")
args = parser.parse_args()

set_tracing_disabled(True)
# The SDK's own HTTP client trusts the environment, where a proxy setting could divert loopback calls.
os.environ["no_proxy"] = "*"

for line in sys.stdin.buffer:
    answer: Json
    try:
        answer = {"outputs": asyncio.run(run_agent(args, json.loads(line)))}
    except Exception as error:  # The transport's exceptions are not all wrapped in the SDK's.
        answer = {"error": repr(error)}  # Unlike str, this shows what an exception group holds.
    print(json.dumps(answer), flush=True)
