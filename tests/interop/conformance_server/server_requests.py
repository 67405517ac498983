"""Handshake-era tools that send the client a request on the call's stream and wait for its answer."""

import json

from app import tool
from mcp.server.mcpserver import Context
from mcp_types import SamplingMessage, TextContent


async def elicit(ctx: Context, message: str, properties: dict[str, object], **keywords: object) -> str:
    schema = {"type": "object", "properties": properties, **keywords}
    answer = await ctx.session.elicit_form(message, schema, related_request_id=ctx.request_id)
    return f"action={answer.action}, content={json.dumps(answer.content)}"


@tool
async def test_sampling(prompt: str, ctx: Context) -> str:
    """Have the client's model answer a prompt."""
    messages = [SamplingMessage(role="user", content=TextContent(text=prompt))]
    answer = await ctx.session.create_message(messages, max_tokens=100, related_request_id=ctx.request_id)
    return f"LLM response: {answer.content.text}"


@tool
async def test_elicitation(message: str, ctx: Context) -> str:
    """Ask the user for a name and an address."""
    properties: dict[str, object] = {
        "username": {"type": "string", "description": "User's response"},
        "email": {"type": "string", "description": "User's email address"},
    }
    return "User response: " + await elicit(ctx, message, properties, required=list(properties))


@tool
async def test_elicitation_sep1034_defaults(ctx: Context) -> str:
    """Show a form with a default for every primitive type."""
    properties: dict[str, object] = {
        "name": {"type": "string", "default": "John Doe"},
        "age": {"type": "integer", "default": 30},
        "score": {"type": "number", "default": 95.5},
        "status": {"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        "verified": {"type": "boolean", "default": True},
    }
    return "Elicitation completed: " + await elicit(ctx, "Check the defaults", properties)


@tool
async def test_elicitation_sep1330_enums(ctx: Context) -> str:
    """Show a form with all five kinds of enum."""
    untitled = {"type": "string", "enum": ["option1", "option2", "option3"]}
    titled = [{"const": f"value{n}", "title": f"Choice {n}"} for n in (1, 2, 3)]
    properties: dict[str, object] = {
        "untitledSingle": untitled,
        "titledSingle": {"type": "string", "oneOf": titled},
        "legacyEnum": {
            "type": "string",
            "enum": ["opt1", "opt2", "opt3"],
            "enumNames": ["One", "Two", "Three"],
        },
        "untitledMulti": {"type": "array", "items": untitled},
        "titledMulti": {"type": "array", "items": {"anyOf": titled}},
    }
    return "Elicitation completed: " + await elicit(ctx, "Pick some options", properties)
