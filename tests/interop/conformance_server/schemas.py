"""Tools whose input schema is what the suite examines."""

from typing import Annotated

from app import server, tool
from pydantic import Field


@tool
def test_custom_header(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
    """Return the region, which 2026-07-28 clients repeat in an Mcp-Param-Region header."""
    return region


@tool
def json_schema_2020_12_tool() -> str:
    """Advertise JSON Schema 2020-12 keywords."""
    return "The suite lists this tool but never calls it."


# No Python signature yields these keywords, so they replace the generated schema.
registered = server._tool_manager.get_tool("json_schema_2020_12_tool")
assert registered
registered.parameters = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {
        "address": {
            "$anchor": "addressDef",
            "type": "object",
            "properties": {"street": {"type": "string"}, "city": {"type": "string"}},
        }
    },
    "properties": {
        "name": {"type": "string"},
        "address": {"$ref": "#/$defs/address"},
        "contactMethod": {"type": "string", "enum": ["phone", "email"]},
        "phone": {"type": "string"},
        "email": {"type": "string"},
    },
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
    "if": {"properties": {"contactMethod": {"const": "phone"}}, "required": ["contactMethod"]},
    "then": {"required": ["phone"]},
    "else": {"required": ["email"]},
    "additionalProperties": False,
}
