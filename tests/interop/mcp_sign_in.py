"""OAuth sign-in for mcp_client.py, with what an application must give the SDK (1.x or 2.x) and no more.

The SDK is told only the MCP server's URL. It finds the provider, registers and refreshes by itself.
"""

from importlib.metadata import version
from typing import Any

import httpx
from mcp.client import auth
from mcp.shared.auth import OAuthClientInformationFull, OAuthClientMetadata, OAuthToken

SDK_1 = version("mcp").startswith("1.")
# Nothing listens here, because the browser stops at the redirect that leads to it.
CALLBACK_URL = "http://127.0.0.1/callback"
REGISTRATION = {
    "client_name": "Test client",
    "redirect_uris": [CALLBACK_URL],
    "grant_types": ["authorization_code", "refresh_token"],
    "token_endpoint_auth_method": "none",
}


class Storage:
    """Keeps the SDK's registration and tokens in memory."""

    def __init__(self) -> None:
        self.tokens: OAuthToken | None = None
        self.client_info: OAuthClientInformationFull | None = None

    async def get_tokens(self) -> OAuthToken | None:
        return self.tokens

    async def set_tokens(self, tokens: OAuthToken) -> None:
        self.tokens = tokens

    async def get_client_info(self) -> OAuthClientInformationFull | None:
        return self.client_info

    async def set_client_info(self, client_info: OAuthClientInformationFull) -> None:
        self.client_info = client_info


class Browser:
    """Stands in for a person who fills in the login form of node/oidc_provider.mjs."""

    def __init__(self, login: str) -> None:
        self.login = login
        self.callback_query: dict[str, str] = {}

    async def sign_in(self, authorization_url: str) -> None:
        # A second sign-in would hide a refresh that failed, or a token that the server refused.
        if self.callback_query:
            raise RuntimeError("the person was asked to sign in a second time")
        async with httpx.AsyncClient(trust_env=False, timeout=30) as http:
            form = await follow_redirects(http, await http.get(authorization_url))
            if form.status_code != 200:
                raise RuntimeError(f"the provider showed no login form: {form.text}")
            answer = await follow_redirects(http, await http.post(form.url, data={"login": self.login}))
        if answer.next_request is None or "code" not in answer.next_request.url.params:
            raise RuntimeError(f"the provider gave no authorization code: {answer.text}")
        self.callback_query = dict(answer.next_request.url.params)

    async def callback(self) -> Any:
        """What the provider sent back, in the form that this version of the SDK takes."""
        if SDK_1:
            return self.callback_query["code"], self.callback_query["state"]
        return auth.AuthorizationCodeResult.model_validate(self.callback_query)


async def follow_redirects(http: httpx.AsyncClient, answer: httpx.Response) -> httpx.Response:
    """Stops at a page, or at the redirect back to the client."""
    while answer.next_request and not str(answer.next_request.url).startswith(CALLBACK_URL):
        answer = await http.send(answer.next_request)
    return answer


def sign_in_as(login: str, server_url: str) -> auth.OAuthClientProvider:
    """The `auth` of an HTTP client. It signs in when the server first answers 401."""
    browser = Browser(login)
    return auth.OAuthClientProvider(
        server_url,
        OAuthClientMetadata.model_validate(REGISTRATION),
        Storage(),
        redirect_handler=browser.sign_in,
        callback_handler=browser.callback,
    )
