"""Prompts, and the completion of their arguments."""

from app import server
from mcp_types import Completion, CompletionArgument, ContentBlock
from samples import RED_PIXEL, embedded


@server.prompt()
def test_simple_prompt() -> str:
    """A prompt without arguments."""
    return "This is a simple prompt for testing."


@server.prompt()
def test_prompt_with_arguments(arg1: str, arg2: str) -> str:
    """A prompt that quotes its arguments."""
    return f"Prompt with arguments: arg1='{arg1}', arg2='{arg2}'"


@server.prompt()
def test_prompt_with_embedded_resource(resourceUri: str) -> list[ContentBlock | str]:
    """A prompt that embeds a resource."""
    resource = embedded(resourceUri, "Embedded resource content for testing.")
    return [resource, "Please process the embedded resource above."]


@server.prompt()
def test_prompt_with_image() -> list[ContentBlock | str]:
    """A prompt that shows an image."""
    return [RED_PIXEL, "Please analyze the image above."]


@server.completion()  # type: ignore[no-untyped-call, untyped-decorator]  # The SDK leaves it unannotated.
async def complete(ref: object, argument: CompletionArgument, context: object) -> Completion:
    return Completion(values=[word for word in ("paris", "park", "party") if word.startswith(argument.value)])
