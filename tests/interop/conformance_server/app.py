"""The server on which the other modules register their fixtures."""

from mcp.server.context import ServerRequestContext
from mcp.server.mcpserver import MCPServer
from mcp_types import EmptyResult, RequestParams

server = MCPServer("conformance-fixtures", version="1.0.0", log_level="WARNING")

# Without this the SDK would add an output schema and structured content, which no scenario describes.
tool = server.tool(structured_output=False)


def acknowledge(method: str, params_type: type[RequestParams]) -> None:
    """Answer `method` with an empty result, for methods whose effect the suite never looks at."""

    async def handler(ctx: ServerRequestContext, params: RequestParams) -> EmptyResult:
        return EmptyResult()

    # MCPServer has no public way to serve the methods that 2026-07-28 removed.
    server._lowlevel_server.add_request_handler(method, params_type, handler)
