"""Tools that answer at once, one for each kind of result."""

from app import tool
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ContentBlock, TextContent
from samples import RED_PIXEL, SILENCE, embedded


@tool
def test_simple_text() -> str:
    """Return text."""
    return "This is a simple text response for testing."


@tool
def test_image_content() -> ContentBlock:
    """Return an image."""
    return RED_PIXEL


@tool
def test_audio_content() -> ContentBlock:
    """Return audio."""
    return SILENCE


@tool
def test_embedded_resource() -> ContentBlock:
    """Return an embedded resource."""
    return embedded("test://embedded-resource", "This is an embedded resource content.")


@tool
def test_multiple_content_types() -> list[ContentBlock]:
    """Return text, an image and an embedded resource."""
    return [
        TextContent(text="Multiple content types test:"),
        RED_PIXEL,
        embedded("test://mixed-content-resource", '{"test":"data","value":123}', "application/json"),
    ]


@tool
def test_error_handling() -> str:
    """Return a result with isError set."""
    raise ToolError("This tool intentionally returns an error for testing")
