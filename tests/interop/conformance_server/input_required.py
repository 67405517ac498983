"""2026-07-28 fixtures that ask for input by returning `input_required` and are then called again.

The SDK seals `requestState` on the way out and refuses an altered one, so plain words do as state here.
"""

from app import server, tool
from mcp.server.mcpserver import Context
from mcp.shared.exceptions import MCPError
from mcp_types import (
    MISSING_REQUIRED_CLIENT_CAPABILITY,
    CreateMessageRequest,
    CreateMessageRequestParams,
    ElicitRequest,
    ElicitRequestFormParams,
    InputRequest,
    InputRequiredResult,
    ListRootsRequest,
    SamplingMessage,
    TextContent,
)

Reply = str | InputRequiredResult


def form(message: str, field: str, kind: str = "string") -> ElicitRequest:
    schema = {"type": "object", "properties": {field: {"type": kind}}, "required": [field]}
    return ElicitRequest(params=ElicitRequestFormParams(message=message, requested_schema=schema))


def sample(prompt: str) -> CreateMessageRequest:
    message = SamplingMessage(role="user", content=TextContent(text=prompt))
    return CreateMessageRequest(params=CreateMessageRequestParams(messages=[message], max_tokens=100))


NAME = form("What is your name?", "name")
CONFIRM = form("Please confirm", "ok", "boolean")
GREETING = sample("Generate a greeting")
ROOTS = ListRootsRequest()


def ask(ctx: Context, state: str | None = None, **requests: InputRequest) -> Reply:
    """Ask until one call carries `state` and every answer, then echo the answers. Extra ones are ignored."""
    answers = ctx.input_responses or {}
    if ctx.request_state != state or not requests.keys() <= answers.keys():
        return InputRequiredResult(input_requests=requests, request_state=state)
    lines = [f"{key}: {answers[key].model_dump_json(by_alias=True, exclude_none=True)}" for key in requests]
    return "\n".join(["state-ok", *lines] if state else lines)


def declares(ctx: Context, capability: str) -> bool:
    return getattr(ctx.client_capabilities, capability, None) is not None


@tool
def test_input_required_result_elicitation(ctx: Context) -> Reply:
    """Ask the user for a name."""
    return ask(ctx, user_name=NAME)


@tool
def test_streaming_elicitation(ctx: Context) -> Reply:
    """Ask the user for a name, without a request of the server's own on the stream."""
    return ask(ctx, user_name=NAME)


@tool
def test_input_required_result_sampling(ctx: Context) -> Reply:
    """Ask the client's model a question."""
    return ask(ctx, capital_question=sample("What is the capital of France?"))


@tool
def test_input_required_result_list_roots(ctx: Context) -> Reply:
    """Ask for the client's roots."""
    return ask(ctx, client_roots=ROOTS)


@tool
def test_input_required_result_request_state(ctx: Context) -> Reply:
    """Ask for confirmation, and require the state back."""
    return ask(ctx, "confirming", confirm=CONFIRM)


@tool
def test_input_required_result_tampered_state(ctx: Context) -> Reply:
    """Hand out a state for the client to alter."""
    return ask(ctx, "untouched", confirm=CONFIRM)


@tool
def test_input_required_result_multiple_inputs(ctx: Context) -> Reply:
    """Ask for all three kinds of input at once."""
    return ask(ctx, "gathering", user_name=NAME, greeting=GREETING, client_roots=ROOTS)


@tool
def test_input_required_result_multi_round(ctx: Context) -> Reply:
    """Ask two questions in turn, with a new state for the second."""
    if ctx.request_state != "round-2":
        first = ask(ctx, "round-1", step1=form("Step 1: What is your name?", "name"))
        if isinstance(first, InputRequiredResult):
            return first
    return ask(ctx, "round-2", step2=form("Step 2: What is your favorite color?", "color"))


@tool
def test_input_required_result_capabilities(ctx: Context) -> Reply:
    """Ask only for what the client declared."""
    wanted: dict[str, InputRequest] = {"elicitation": NAME, "sampling": GREETING, "roots": ROOTS}
    return ask(ctx, None, **{key: request for key, request in wanted.items() if declares(ctx, key)})


@tool
def test_missing_capability(ctx: Context) -> str:
    """Refuse a client that did not declare sampling."""
    if not declares(ctx, "sampling"):
        data: dict[str, object] = {"requiredCapabilities": {"sampling": {}}}
        raise MCPError(MISSING_REQUIRED_CLIENT_CAPABILITY, "This tool needs sampling", data)
    return "The client declared sampling."


@server.prompt()
def test_input_required_result_prompt(ctx: Context) -> Reply:
    """Ask the user what the prompt should say."""
    return ask(ctx, user_context=form("What context should the prompt use?", "context"))
