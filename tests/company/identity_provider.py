"""A stand-in for an OpenID Connect provider: the code flow with PKCE, RS256 and userinfo.

    with IdentityProvider(Okta()) as provider:
        ...  # Start Flightdeck with `provider.flags()`.
        browser = httpx.Client(base_url=flightdeck_url)
        provider.sign_in(browser, Account("alice@example.com", groups=["finance"]))

It listens on loopback. To serve it under another name, give `origin`, in which `{port}` stands for its port.
"""

import base64
import hashlib
import json
import secrets
import ssl
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, unquote_plus, urlencode, urlsplit

import httpx
import jwt
from cryptography.hazmat.primitives.asymmetric import rsa
from jwt.algorithms import RSAAlgorithm

from .vendors import Account, Claims, Vendor

CLIENT_ID = "arrestor"
# Basic authentication must encode some of these characters.
CLIENT_SECRET = "q7~client.secret+/="
KEY_ID = "signing-1"

Fields = dict[str, str]


@dataclass(frozen=True)
class Answer:
    status: int
    body: Claims = field(default_factory=dict)
    location: str | None = None


@dataclass(frozen=True)
class Grant:
    account: Account
    request: Fields

    @property
    def scopes(self) -> list[str]:
        return self.request["scope"].split()


def new_key() -> rsa.RSAPrivateKey:
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


def without_none(claims: Claims) -> Claims:
    return {name: value for name, value in claims.items() if value is not None}


def left_half_hash(text: str) -> str:
    return base64url(hashlib.sha256(text.encode()).digest()[:16])


def base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def is_the_client(form: Fields, authorization: str) -> bool:
    if not authorization.startswith("Basic "):
        return (form.get("client_id"), form.get("client_secret")) == (CLIENT_ID, CLIENT_SECRET)
    if "client_secret" in form:
        return False
    name, _, secret = base64.b64decode(authorization.removeprefix("Basic ")).decode().partition(":")
    return (unquote_plus(name), unquote_plus(secret)) == (CLIENT_ID, CLIENT_SECRET)


class IdentityProvider:
    def __init__(
        self,
        vendor: Vendor | None = None,
        *,
        origin: str | None = None,
        tls: ssl.SSLContext | None = None,
        port: int = 0,
    ) -> None:
        self.vendor = vendor or Vendor()
        self.published_key = new_key()
        self.signing_key = self.published_key
        self.userinfo_status = 200
        # Whoever comes to the authorization endpoint is this person. None is someone without access.
        self.account: Account | None = None
        self.requested_paths: list[str] = []
        self._codes: dict[str, Grant] = {}
        self._access_tokens: dict[str, Grant] = {}

        self._server = Server(self, port, tls)
        self.port = self._server.server_port
        default_origin = "https://127.0.0.1:{port}" if tls else "http://127.0.0.1:{port}"
        self.origin = (origin or default_origin).format(port=self.port)

    def __enter__(self) -> "IdentityProvider":
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    @property
    def issuer(self) -> str:
        return self.origin + self.vendor.issuer_path

    def flags(self) -> list[str]:
        """What Flightdeck needs to use this provider."""
        client = ["--oidc-client-id", CLIENT_ID, "--oidc-client-secret", CLIENT_SECRET]
        return ["--oidc-issuer", self.issuer, *client]

    def sign_in(self, browser: httpx.Client, account: Account | None) -> httpx.Response:
        """Signs in a client whose base URL is Flightdeck's, and returns Flightdeck's last answer.

        The visit to the provider is made in this process, so the client need not be able to reach it.
        """
        start = browser.get("/sign-in/start", follow_redirects=False)
        if not start.is_redirect:
            return start
        address, _, query = start.headers["location"].partition("?")
        assert address == self.origin + self.vendor.authorize_path
        answer = self._authorize(dict(parse_qsl(query)), account)
        assert answer.location, answer.body
        callback = urlsplit(answer.location)
        return browser.get(f"{callback.path}?{callback.query}", follow_redirects=False)

    def sign(self, claims: Claims) -> str:
        """A JWT of this issuer that is good for an hour. It also serves as a caller's access token."""
        now = int(time.time())
        payload = without_none({"iss": self.issuer, "iat": now, "exp": now + 3600} | claims)
        return jwt.encode(payload, self.signing_key, "RS256", headers={"kid": KEY_ID})

    def answer(self, method: str, path: str, fields: Fields, authorization: str) -> Answer:
        self.requested_paths.append(path)
        vendor = self.vendor
        route = (method, path)
        if route == ("GET", vendor.issuer_path.rstrip("/") + "/.well-known/openid-configuration"):
            return self._metadata()
        if route == ("GET", vendor.keys_path):
            return self._keys()
        if route == ("GET", vendor.authorize_path):
            return self._authorize(fields, self.account)
        if route == ("POST", vendor.token_path):
            return self._exchange(fields, authorization)
        if path == vendor.userinfo_path:
            return self._userinfo(authorization)
        return Answer(404, {"error": "not_found"})

    def _metadata(self) -> Answer:
        vendor = self.vendor
        endpoints = {
            "issuer": self.issuer,
            "authorization_endpoint": self.origin + vendor.authorize_path,
            "token_endpoint": self.origin + vendor.token_path,
            "userinfo_endpoint": self.origin + vendor.userinfo_path,
            "jwks_uri": self.origin + vendor.keys_path,
            "scopes_supported": vendor.scopes,
        }
        return Answer(200, endpoints | vendor.metadata())

    def _keys(self) -> Answer:
        numbers = RSAAlgorithm.to_jwk(self.published_key.public_key(), as_dict=True)
        key = {"kty": "RSA", "use": "sig", "kid": KEY_ID, "n": numbers["n"], "e": numbers["e"]}
        return Answer(200, {"keys": [key | dict(self.vendor.key_fields)]})

    def _authorize(self, request: Fields, account: Account | None) -> Answer:
        if request.get("client_id") != CLIENT_ID or "redirect_uri" not in request:
            return Answer(400, {"error": "invalid_request"})
        result = self._decide(request, account) | {"state": request.get("state", "")}
        return Answer(302, location=f"{request['redirect_uri']}?{urlencode(result)}")

    def _decide(self, request: Fields, account: Account | None) -> Fields:
        scopes = set(request.get("scope", "").split())
        has_unknown_scope = not scopes.issubset(self.vendor.scopes)
        if request.get("response_type") != "code":
            return {"error": "unsupported_response_type"}
        if request.get("code_challenge_method") != "S256" or "code_challenge" not in request:
            return {"error": "invalid_request", "error_description": "PKCE is required"}
        if "openid" not in scopes or (has_unknown_scope and self.vendor.refuses_unknown_scopes):
            return {"error": "invalid_scope"}
        if account is None:
            return {"error": "access_denied", "error_description": "This person is not assigned to the app"}
        code = secrets.token_urlsafe()
        self._codes[code] = Grant(account, request)
        return {"code": code}

    def _exchange(self, form: Fields, authorization: str) -> Answer:
        if not is_the_client(form, authorization):
            return Answer(401, {"error": "invalid_client"})
        if form.get("grant_type") != "authorization_code":
            return Answer(400, {"error": "unsupported_grant_type"})
        grant = self._codes.pop(form.get("code", ""), None)
        if grant is None or form.get("redirect_uri") != grant.request["redirect_uri"]:
            return Answer(400, {"error": "invalid_grant"})
        challenge = base64url(hashlib.sha256(form.get("code_verifier", "").encode()).digest())
        if challenge != grant.request["code_challenge"]:
            return Answer(400, {"error": "invalid_grant", "error_description": "PKCE failed"})

        access_token = secrets.token_urlsafe()
        self._access_tokens[access_token] = grant
        claims = {
            "sub": self.vendor.subject(grant.account),
            "aud": CLIENT_ID,
            "nonce": grant.request.get("nonce"),
            "at_hash": left_half_hash(access_token),
        }
        claims |= self.vendor.id_token(grant.account, grant.scopes)
        id_token = self.sign(claims | grant.account.id_token)
        tokens = {"access_token": access_token, "id_token": id_token, "token_type": "Bearer"}
        return Answer(200, tokens | {"expires_in": 3600, "scope": grant.request["scope"]})

    def _userinfo(self, authorization: str) -> Answer:
        if self.userinfo_status != 200:
            return Answer(self.userinfo_status, {"error": "temporarily_unavailable"})
        scheme, _, access_token = authorization.partition(" ")
        grant = self._access_tokens.get(access_token)
        if scheme != "Bearer" or grant is None:
            return Answer(401, {"error": "invalid_token"})
        claims = {"sub": self.vendor.subject(grant.account)}
        claims |= self.vendor.userinfo(grant.account, grant.scopes)
        return Answer(200, without_none(claims | grant.account.userinfo))


class Server(ThreadingHTTPServer):
    def __init__(self, provider: IdentityProvider, port: int, tls: ssl.SSLContext | None) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.provider = provider
        if tls:
            # The handshake then happens in the connection's own thread.
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)


class Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        self.respond(urlsplit(self.path).query)

    def do_POST(self) -> None:
        self.respond(self.rfile.read(int(self.headers.get("content-length", 0))).decode())

    def respond(self, encoded_fields: str) -> None:
        path = urlsplit(self.path).path
        fields = dict(parse_qsl(encoded_fields))
        answer = self.server.provider.answer(
            self.command, path, fields, self.headers.get("authorization", "")
        )
        body = json.dumps(answer.body).encode()
        self.send_response(answer.status)
        if answer.location:
            self.send_header("location", answer.location)
        self.send_header("content-type", "application/json; charset=utf-8")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
