"""The decisions of a strict authorization server, behind the MCP SDK's routes.

Each refresh replaces both tokens, and a refresh token that comes a second time revokes its whole grant.
"""

import secrets
import time
from dataclasses import dataclass

from mcp.server.auth.provider import (
    AccessToken,
    AuthorizationCode,
    AuthorizationParams,
    AuthorizeError,
    OAuthAuthorizationServerProvider,
    RefreshToken,
    construct_redirect_uri,
)
from mcp.shared.auth import OAuthClientInformationFull, OAuthToken

SCOPE = "mcp"


@dataclass
class Grant:
    """One person's consent, or one token of a client that acts for itself."""

    client_id: str
    scopes: list[str]
    access_token: str | None = None
    refresh_token: str | None = None

    def revoke(self) -> None:
        self.access_token = None
        self.refresh_token = None


class Provider(OAuthAuthorizationServerProvider[AuthorizationCode, RefreshToken, AccessToken]):
    def __init__(self, issuer: str, resource: str, consent_url: str) -> None:
        self.issuer = issuer
        self.resource = resource
        self._consent_url = consent_url

        self.token_seconds = 3600
        self.gives_refresh_tokens = True
        self.rotates_refresh_tokens = True

        self.clients: dict[str, OAuthClientInformationFull] = {}
        self.grants: list[Grant] = []
        self.refreshes = 0
        self.reused_refresh_tokens = 0
        self._awaiting_consent: dict[str, tuple[str, AuthorizationParams]] = {}
        self._codes: dict[str, AuthorizationCode] = {}
        # These two also keep the tokens that no longer work.
        self._expiry_by_access_token: dict[str, float] = {}
        self._grant_by_refresh_token: dict[str, Grant] = {}

    def add_client(
        self, client_id: str, secret: str | None, method: str, redirect_uri: str | None = None
    ) -> None:
        """Registers a client by hand. It can authenticate only by `method`."""
        fields = {
            "client_id": client_id,
            "client_secret": secret,
            "token_endpoint_auth_method": method,
            "redirect_uris": [redirect_uri] if redirect_uri else None,
            "scope": SCOPE,
        }
        self.clients[client_id] = OAuthClientInformationFull.model_validate(fields)

    def revoke_grants(self) -> None:
        for grant in self.grants:
            grant.revoke()

    def revoke_access_tokens(self) -> None:
        for grant in self.grants:
            grant.access_token = None

    def expired_tokens(self) -> int:
        expiries = list(self._expiry_by_access_token.values())
        return sum(expiry < time.time() for expiry in expiries)

    def all_secrets(self) -> list[str]:
        client_secrets = [client.client_secret for client in self.clients.values() if client.client_secret]
        return [*client_secrets, *self._expiry_by_access_token, *self._grant_by_refresh_token]

    async def get_client(self, client_id: str) -> OAuthClientInformationFull | None:
        return self.clients.get(client_id)

    async def register_client(self, client_info: OAuthClientInformationFull) -> None:
        self.clients[client_info.client_id] = client_info

    async def authorize(self, client: OAuthClientInformationFull, params: AuthorizationParams) -> str:
        if params.resource != self.resource:
            raise AuthorizeError("invalid_target", f"{params.resource} is not served here")
        request_id = secrets.token_hex(8)
        self._awaiting_consent[request_id] = (client.client_id, params)
        return f"{self._consent_url}?request={request_id}"

    def decide(self, request_id: str, is_allowed: bool) -> str:
        """Takes a person's answer on the consent page, and returns where their browser goes next."""
        client_id, params = self._awaiting_consent.pop(request_id)
        callback = construct_redirect_uri(str(params.redirect_uri), state=params.state, iss=self.issuer)
        if not is_allowed:
            return construct_redirect_uri(callback, error="access_denied", error_description="Not today")
        code = secrets.token_urlsafe(24)
        self._codes[code] = AuthorizationCode(
            code=code,
            scopes=params.scopes or [],
            expires_at=time.time() + 600,
            client_id=client_id,
            code_challenge=params.code_challenge,
            redirect_uri=params.redirect_uri,
            redirect_uri_provided_explicitly=params.redirect_uri_provided_explicitly,
        )
        return construct_redirect_uri(callback, code=code)

    async def load_authorization_code(
        self, client: OAuthClientInformationFull, authorization_code: str
    ) -> AuthorizationCode | None:
        return self._codes.get(authorization_code)

    async def exchange_authorization_code(
        self, client: OAuthClientInformationFull, authorization_code: AuthorizationCode
    ) -> OAuthToken:
        del self._codes[authorization_code.code]
        grant = Grant(client.client_id, authorization_code.scopes)
        self.grants.append(grant)
        return self._issue(grant, with_refresh_token=self.gives_refresh_tokens)

    def exchange_client_credentials(self, client_id: str, scopes: list[str]) -> OAuthToken:
        grant = Grant(client_id, scopes)
        self.grants.append(grant)
        return self._issue(grant, with_refresh_token=False)

    async def load_refresh_token(
        self, client: OAuthClientInformationFull, refresh_token: str
    ) -> RefreshToken | None:
        grant = self._grant_by_refresh_token.get(refresh_token)
        if grant is None or grant.refresh_token is None:
            return None
        if refresh_token != grant.refresh_token:
            self.reused_refresh_tokens += 1
            grant.revoke()
            return None
        return RefreshToken(token=refresh_token, client_id=grant.client_id, scopes=grant.scopes)

    async def exchange_refresh_token(
        self, client: OAuthClientInformationFull, refresh_token: RefreshToken, scopes: list[str]
    ) -> OAuthToken:
        self.refreshes += 1
        grant = self._grant_by_refresh_token[refresh_token.token]
        return self._issue(grant, with_refresh_token=self.rotates_refresh_tokens)

    def _issue(self, grant: Grant, with_refresh_token: bool) -> OAuthToken:
        grant.access_token = f"access-{secrets.token_hex(16)}"
        self._expiry_by_access_token[grant.access_token] = time.time() + self.token_seconds
        answer = OAuthToken(access_token=grant.access_token, expires_in=self.token_seconds)
        if with_refresh_token:
            grant.refresh_token = f"refresh-{secrets.token_hex(16)}"
            self._grant_by_refresh_token[grant.refresh_token] = grant
            answer.refresh_token = grant.refresh_token
        return answer

    async def load_access_token(self, token: str) -> AccessToken | None:
        grant = next((grant for grant in self.grants if grant.access_token == token), None)
        if grant is None or self._expiry_by_access_token[token] < time.time():
            return None
        return AccessToken(
            token=token, client_id=grant.client_id, scopes=grant.scopes, resource=self.resource
        )

    async def revoke_token(self, token: AccessToken | RefreshToken) -> None:
        for grant in self.grants:
            if token.token in (grant.access_token, grant.refresh_token):
                grant.revoke()
