"""A company's network: a proxy, the servers behind it, and a fleet that has no name server."""

import shutil
import threading
from collections.abc import Mapping
from http.server import BaseHTTPRequestHandler

from compatibility.upstream import Reply, Request, handler_for
from deploy.machine import NSS_WRAPPER

from .certificates import Authority
from .fleet import CountingUpstream, Fleet, Server, serve_http
from .identity_provider import IdentityProvider
from .squid import Squid

# Only the proxy can resolve these. Each use has its own, by which the proxy's log tells them apart.
OUTSIDE = [
    f"{name}.company.test"
    for name in (
        *("crm", "models", "stream", "agents", "hooks", "login", "issuer", "tokens", "billing"),
        *("plain", "traces", "tenant"),
    )
]
# The fleet can resolve these as well. Only the address guard ever sees the private address.
NEARBY = "wiki.office.test"
PRIVATE = "private.office.test"
PRIVATE_ADDRESS = "10.255.0.1"
HOSTS_OF_THE_FLEET = f"""
127.0.0.1 localhost app.localhost {NEARBY}
127.0.0.1 database.office.test flightdeck.office.test peers.office.test redis.office.test
{PRIVATE_ADDRESS} {PRIVATE}
"""
ACCESS_TOKEN = "test-only-access-token"


class Upstream(CountingUpstream):
    """It also gives tokens at /token."""

    def reply(self, request: Request) -> Reply:
        if request.path == "/token":
            return Reply(body={"access_token": ACCESS_TOKEN, "token_type": "Bearer", "expires_in": 3600})
        return super().reply(request)


def streaming_model(may_finish: threading.Event) -> type[BaseHTTPRequestHandler]:
    """It sends "First", and "Second" only once it may finish."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response_only(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            self._send_text(b"First")
            may_finish.wait()
            self._send_text(b"Second")
            self.wfile.write(b"data: [DONE]\n\n")

        def _send_text(self, text: bytes) -> None:
            self.wfile.write(b'data: {"choices":[{"index":0,"delta":{"content":"%s"}}]}\n\n' % text)

    return Handler


class Network:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        cleanup = fleet.cleanup
        authority = Authority(fleet.directory)
        identity = authority.issue("company", "*.company.test", "127.0.0.1")
        tls = identity.server_context()
        self.proxy = Squid(fleet.directory / "squid", [*OUTSIDE, NEARBY, PRIVATE], identity, cleanup)

        self.upstream = Upstream()
        self._plain_port = serve_http(handler_for(self.upstream), cleanup)
        self._tls_port = serve_http(handler_for(self.upstream), cleanup, tls)
        self.stream_may_finish = threading.Event()
        cleanup.callback(self.stream_may_finish.set)
        stream_port = serve_http(streaming_model(self.stream_may_finish), cleanup, tls)
        self.stream_url = f"https://stream.company.test:{stream_port}"
        self.login = cleanup.enter_context(
            IdentityProvider(origin="https://login.company.test:{port}", tls=tls)
        )
        self.issuer = cleanup.enter_context(
            IdentityProvider(origin="https://issuer.company.test:{port}", tls=tls)
        )

        hosts = fleet.directory / "hosts"
        hosts.write_text(HOSTS_OF_THE_FLEET)
        # What every server here has, whatever its proxy.
        self.variables = {
            "ARRESTOR_UPSTREAM_CA": str(authority.certificate),
            # A copy, since the loader would split a path with a space.
            "LD_PRELOAD": str(shutil.copy(NSS_WRAPPER, fleet.directory)),
            "NSS_WRAPPER_HOSTS": str(hosts),
            # The C library then asks no name server.
            "RES_OPTIONS": "attempts:0",
        }
        self.proxy_variables = {"HTTP_PROXY": self.proxy.url(), "HTTPS_PROXY": self.proxy.url()}

    def https(self, host: str) -> str:
        """The URL of the upstream under this name."""
        return f"https://{host}:{self._tls_port}"

    def http(self, host: str) -> str:
        return f"http://{host}:{self._plain_port}"

    def add_gateway(self, variables: Mapping[str, str]) -> Server:
        return self.fleet.add_gateway(env={**self.variables, **variables})
