"""What stands in front of the MCP SDK's token endpoint: a record of its requests, and ways to disturb it.

It also adds two things that the SDK leaves out: the check of `resource`, and client credentials.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable

from mcp.server.auth.middleware.client_auth import AuthenticationError, ClientAuthenticator
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from .oauth_provider import Provider

# An answer takes as long as a distant server's, which gives two renewals the time to overlap.
LATENCY_SECONDS = 0.05


def refusal(status: int, error: str, description: str) -> Response:
    return JSONResponse({"error": error, "error_description": description}, status)


class TokenEndpoint:
    def __init__(self, provider: Provider, ask_sdk: Callable[[Request], Awaitable[Response]]) -> None:
        self._provider = provider
        self._ask_sdk = ask_sdk
        self.is_down_for_refreshes = False
        # While this is clear, tokens are issued but the answers are kept back.
        self.may_answer = threading.Event()
        self.may_answer.set()
        # This is laid over an answer to client credentials. None removes a member.
        self.answer_changes: dict[str, object] = {}

        self.forms: list[dict[str, str]] = []
        self.queries: list[str] = []
        self.open_requests = 0
        self.most_open_requests = 0

    async def answer(self, request: Request) -> Response:
        self.open_requests += 1
        self.most_open_requests = max(self.most_open_requests, self.open_requests)
        try:
            response = await self._decide(request)
            await asyncio.sleep(LATENCY_SECONDS)
            await asyncio.to_thread(self.may_answer.wait)
            return response
        finally:
            self.open_requests -= 1

    async def _decide(self, request: Request) -> Response:
        # Reading the body first keeps it for the SDK.
        await request.body()
        form = {name: str(value) for name, value in (await request.form()).items()}
        self.forms.append(form)
        self.queries.append(request.url.query)
        if self.is_down_for_refreshes and form.get("grant_type") == "refresh_token":
            return PlainTextResponse("Back soon", 503)
        if "authorization" in request.headers and "client_secret" in form:
            return refusal(400, "invalid_request", "Authenticate in one way only")
        try:
            client = await ClientAuthenticator(self._provider).authenticate_request(request)
        except AuthenticationError as error:
            return refusal(401, "invalid_client", error.message)
        # Auth0's name for a resource is `audience`.
        if form.get("resource", form.get("audience")) != self._provider.resource:
            return refusal(400, "invalid_target", "That resource is not served here")
        if form.get("grant_type") != "client_credentials":
            return await self._ask_sdk(request)
        token = self._provider.exchange_client_credentials(client.client_id, form.get("scope", "").split())
        answer = token.model_dump() | self.answer_changes
        return JSONResponse({name: value for name, value in answer.items() if value is not None})
