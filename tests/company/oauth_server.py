"""A protected MCP server and its authorization server, on the official SDK's routes and middleware.

The same tokens open a model at /v1 and an agent at /agent. It runs in a thread, so a test reads and changes
its fields directly.
"""

import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx
import uvicorn
from mcp.server.auth.middleware.bearer_auth import RequireAuthMiddleware
from mcp.server.auth.provider import TokenVerifier
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.server.mcpserver import MCPServer
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.routing import Mount, Route, request_response
from starlette.types import Receive, Scope, Send

from .oauth_provider import SCOPE, Provider
from .oauth_token_endpoint import TokenEndpoint

RESOURCE_METADATA_PATH = "/.well-known/oauth-protected-resource/mcp"
ISSUER_METADATA_PATH = "/.well-known/oauth-authorization-server"
# Where an issuer with the path /tenant may publish its metadata.
TENANT_METADATA_PATHS = [
    "/.well-known/oauth-authorization-server/tenant",
    "/.well-known/openid-configuration/tenant",
    "/tenant/.well-known/openid-configuration",
]

CONSENT_PAGE = """<!doctype html>
<html lang="en">
<title>Billing</title>
<h1>Let this application read your invoices?</h1>
<form method="post">
  <button name="answer" value="allow">Allow</button>
  <button name="answer" value="deny">Deny</button>
</form>
</html>"""


class ProtectedServer:
    def __init__(self, port: int, verifier: TokenVerifier | None) -> None:
        """With a `verifier`, it takes the tokens of another authorization server and issues none."""
        self.origin = f"http://127.0.0.1:{port}"
        self.url = f"{self.origin}/mcp"
        self.token_url = f"{self.origin}/token"
        # To a browser, localhost is another site than the console's 127.0.0.1, as a vendor's would be.
        consent_url = f"http://localhost:{port}/consent"
        self.provider = Provider(self.origin, self.url, consent_url)
        self.token_endpoint = TokenEndpoint(self.provider, self._ask_sdk)

        # These are laid over the SDK's documents. None removes a member.
        self.resource_metadata: dict[str, object] = {}
        self.issuer_metadata: dict[str, object] = {"authorization_response_iss_parameter_supported": True}
        self.has_resource_metadata = True
        self._issuer_metadata_path = ISSUER_METADATA_PATH

        self.paths: list[str] = []
        self.authorization_headers: list[str] = []
        self.invoices_looked_up: list[str] = []

        self._mcp = self._new_mcp_server(verifier)
        self._sdk = self._mcp.streamable_http_app(json_response=True)
        self._sdk.routes.append(protected("/v1/chat/completions", answer_as_model))
        self._sdk.routes.append(protected("/agent", answer_as_agent))
        self._sdk.routes.append(protected("/agent/.well-known/agent-card.json", show_agent_card))
        routes = [
            Route(RESOURCE_METADATA_PATH, self._show_resource_metadata),
            Route(ISSUER_METADATA_PATH, self._show_issuer_metadata),
            *[Route(path, self._show_issuer_metadata) for path in TENANT_METADATA_PATHS],
            Route("/consent", self._ask_for_consent, methods=["GET", "POST"]),
            Route("/token", self.token_endpoint.answer, methods=["POST"]),
            Mount("/", self._sdk),
        ]
        self._app = Starlette(routes=routes, lifespan=lambda _: self._mcp.session_manager.run())

    def move_issuer_to_tenant(self, metadata_path: str) -> None:
        """Its issuer gets the path /tenant, and has its metadata only at `metadata_path`."""
        self.provider.issuer = f"{self.origin}/tenant"
        self.resource_metadata["authorization_servers"] = [self.provider.issuer]
        self.issuer_metadata["issuer"] = self.provider.issuer
        self._issuer_metadata_path = metadata_path

    def _new_mcp_server(self, verifier: TokenVerifier | None) -> MCPServer[Any]:
        settings = {
            "issuer_url": self.origin,
            "resource_server_url": self.url,
            "validate_token_resource": True,
            "required_scopes": [SCOPE],
            "client_registration_options": ClientRegistrationOptions(enabled=True, valid_scopes=[SCOPE]),
            "revocation_options": RevocationOptions(enabled=True),
        }
        auth = AuthSettings.model_validate(settings)
        server: MCPServer[Any] = MCPServer(
            "billing",
            auth=auth,
            auth_server_provider=None if verifier else self.provider,
            token_verifier=verifier,
            log_level="WARNING",
        )

        @server.tool()
        async def lookup_invoice(invoice_id: str) -> str:
            self.invoices_looked_up.append(invoice_id)
            return f"invoice {invoice_id} is paid"

        return server

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            self.paths.append(scope["path"])
            self.authorization_headers.extend(Request(scope).headers.getlist("authorization"))
        await self._app(scope, receive, send)

    async def _ask_sdk(self, request: Request) -> Response:
        async with httpx.AsyncClient(transport=httpx.ASGITransport(self._sdk)) as client:
            body = await request.body()
            url = str(request.url)
            answer = await client.request(request.method, url, headers=request.headers.raw, content=body)
        return Response(answer.content, answer.status_code, answer.headers)

    async def _show_changed(self, path: str, changes: dict[str, object]) -> Response:
        async with httpx.AsyncClient(transport=httpx.ASGITransport(self._sdk)) as client:
            original = await client.get(self.origin + path)
        document = original.json() | changes
        return JSONResponse({name: value for name, value in document.items() if value is not None})

    async def _show_resource_metadata(self, request: Request) -> Response:
        if not self.has_resource_metadata:
            return Response(status_code=404)
        return await self._show_changed(RESOURCE_METADATA_PATH, self.resource_metadata)

    async def _show_issuer_metadata(self, request: Request) -> Response:
        if request.url.path != self._issuer_metadata_path:
            return Response(status_code=404)
        return await self._show_changed(ISSUER_METADATA_PATH, self.issuer_metadata)

    async def _ask_for_consent(self, request: Request) -> Response:
        if request.method == "GET":
            return HTMLResponse(CONSENT_PAGE)
        form = await request.form()
        callback = self.provider.decide(request.query_params["request"], form["answer"] == "allow")
        return RedirectResponse(callback, 303)


def protected(path: str, endpoint: Callable[[Request], Awaitable[Response]]) -> Route:
    return Route(path, RequireAuthMiddleware(request_response(endpoint), [SCOPE]))


async def answer_as_model(_: Request) -> Response:
    return JSONResponse({"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1}})


async def answer_as_agent(request: Request) -> Response:
    call = await request.json()
    message = {"messageId": "2", "role": "ROLE_AGENT", "parts": [{"text": "120 USD"}]}
    return JSONResponse({"jsonrpc": "2.0", "id": call["id"], "result": {"message": message}})


async def show_agent_card(_: Request) -> Response:
    return JSONResponse({"name": "Pricing", "skills": [{"id": "quote"}]})


@contextmanager
def serve_protected(verifier: TokenVerifier | None = None) -> Iterator[ProtectedServer]:
    # The socket listens from here on, so an early request waits for uvicorn.
    listener = socket.create_server(("127.0.0.1", 0))
    server = ProtectedServer(listener.getsockname()[1], verifier)
    runner = uvicorn.Server(uvicorn.Config(server, log_level="warning", ws="none"))
    threading.Thread(target=runner.run, args=[[listener]], daemon=True).start()
    try:
        yield server
    finally:
        server.token_endpoint.may_answer.set()
        runner.should_exit = True
