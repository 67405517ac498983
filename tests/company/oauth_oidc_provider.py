"""npm's oidc-provider as an MCP server's separate authorization server, with JWTs as access tokens."""

import httpx
import jwt
from benchmark.processes import reserve_port, serve
from deploy.machine import REPO, TOOLS, http
from mcp.server.auth.provider import AccessToken

from .fleet import Fleet


class OidcProvider:
    def __init__(self, fleet: Fleet) -> None:
        port = reserve_port(fleet.cleanup)
        command = [TOOLS / "node/bin/node", REPO / "tests/interop/node/oidc_provider.mjs", "--port", port]
        running = serve(*command, port=port, log=fleet.directory / "oidc-provider.log")
        self.issuer = fleet.cleanup.enter_context(running).url
        [public_key] = http.get(f"{self.issuer}/jwks").json()["keys"]
        self._key = jwt.PyJWK(public_key, "RS256")
        self.revoked_tokens: set[str] = set()

    def log_in(self, authorization_url: str) -> httpx.URL:
        """Returns the callback, which is not yet opened."""
        with httpx.Client(trust_env=False, base_url=self.issuer, timeout=30) as browser:
            login_page = browser.get(authorization_url).headers["Location"]
            assert "/interaction/" in login_page, f"the request for authorization was refused: {login_page}"
            resumed = browser.post(login_page, data={"login": "ada"}).headers["Location"]
            return httpx.URL(browser.get(resumed).headers["Location"])

    async def verify_token(self, token: str) -> AccessToken | None:
        if token in self.revoked_tokens:
            return None
        # The SDK's middleware compares the audience with its own URL.
        claims = jwt.decode(token, self._key, issuer=self.issuer, options={"verify_aud": False})
        scopes = claims["scope"].split()
        return AccessToken(token=token, client_id=claims["client_id"], scopes=scopes, resource=claims["aud"])
