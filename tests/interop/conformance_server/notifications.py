"""Tools that send something on a stream before their result."""

from asyncio import sleep

from app import acknowledge, tool
from mcp.server.mcpserver import Context
from mcp_types import SetLevelRequestParams

# Seconds between messages, so that each arrives on its own while the call is still running.
PAUSE = 0.05

acknowledge("logging/setLevel", SetLevelRequestParams)


@tool
async def test_tool_with_logging(ctx: Context) -> str:
    """Log three messages."""
    for message in "Tool execution started", "Tool processing data", "Tool execution completed":
        await ctx.info(message)
        await sleep(PAUSE)
    return "Logged three messages."


@tool
async def test_logging_tool(ctx: Context) -> str:
    """Log a message, which a 2026-07-28 client must not get unless it set a log level."""
    await ctx.info("Only for clients that asked")
    return "Logged one message."


@tool
async def test_tool_with_progress(ctx: Context) -> str:
    """Report progress three times."""
    for progress in 0, 50, 100:
        await ctx.report_progress(progress, total=100)
        await sleep(PAUSE)
    return "Reported progress three times."


@tool
async def test_trigger_tool_change(ctx: Context) -> str:
    """Tell subscribers that the tool list changed."""
    await ctx.notify_tools_changed()
    return "Announced a tool change."


@tool
async def test_trigger_prompt_change(ctx: Context) -> str:
    """Tell subscribers that the prompt list changed."""
    await ctx.notify_prompts_changed()
    return "Announced a prompt change."


@tool
async def test_reconnection(ctx: Context) -> str:
    """Close the stream early, so that the result arrives only on a resumed GET."""
    await sleep(PAUSE)
    await ctx.close_sse_stream()
    await sleep(PAUSE)
    return "Delivered after reconnection."
