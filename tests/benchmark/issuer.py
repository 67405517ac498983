"""An issuer of JWTs on loopback. It signs with the openssl program, because Python itself has no RSA."""

import base64
import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from .processes import free_port, run, serve
from .rig import Rig

AUDIENCE = "https://gateway.example.com"
GROUP = "agents"
KEY_ID = "benchmark-signing-key"
# What openssl gives every new RSA key.
PUBLIC_EXPONENT = 65537
# Longer than its section may take.
TOKEN_LIFETIME_SECONDS = 3600


def base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


@dataclass(frozen=True)
class Issuer:
    url: str
    private_key: Path

    def entry(self) -> object:
        """Its entry in a workspace's `issuers`."""
        return {
            "id": "corp",
            "issuer": self.url,
            "jwks-url": f"{self.url}/keys.json",
            "audience": AUDIENCE,
            "require": {"groups": GROUP},
        }

    def new_token(self, group: str = GROUP) -> str:
        """An RS256 token of about 1 KB, with claims like those of Entra ID."""
        now = int(time.time())
        header = {"typ": "JWT", "alg": "RS256", "kid": KEY_ID}
        claims = {
            "iss": self.url,
            "aud": AUDIENCE,
            "iat": now,
            "nbf": now,
            "exp": now + TOKEN_LIFETIME_SECONDS,
            "sub": str(uuid4()),
            "oid": str(uuid4()),
            "tid": str(uuid4()),
            "azp": str(uuid4()),
            "name": "Billing agent",
            "preferred_username": "billing-agent@example.com",
            "groups": [str(uuid4()), str(uuid4()), group],
            "scp": "mcp",
            "ver": "2.0",
        }
        content = ".".join(base64url(json.dumps(part).encode()) for part in (header, claims))
        return f"{content}.{base64url(self._sign(content))}"

    def _sign(self, content: str) -> bytes:
        content_file = self.private_key.with_name("content")
        signature_file = self.private_key.with_name("signature")
        content_file.write_text(content)
        run("openssl", "dgst", "-sha256", "-sign", self.private_key, "-out", signature_file, content_file)
        return signature_file.read_bytes()


def public_key(private_key: Path) -> object:
    """As a JSON Web Key."""
    modulus = run("openssl", "rsa", "-in", private_key, "-noout", "-modulus").removeprefix("Modulus=")
    return {
        "kty": "RSA",
        "use": "sig",
        "kid": KEY_ID,
        "n": base64url(bytes.fromhex(modulus)),
        "e": base64url(PUBLIC_EXPONENT.to_bytes(3, "big")),
    }


@contextmanager
def start_issuer(rig: Rig) -> Iterator[Issuer]:
    home = rig.new_home("issuer")
    private_key = home / "key.pem"
    run("openssl", "genrsa", "-out", private_key, 2048)

    published = home / "published"
    published.mkdir()
    (published / "keys.json").write_text(json.dumps({"keys": [public_key(private_key)]}))
    port = free_port()
    command = (sys.executable, "-m", "http.server", "--bind=127.0.0.1", f"--directory={published}", port)
    with serve(*command, port=port, log=home / "log") as server:
        yield Issuer(server.url, private_key)
