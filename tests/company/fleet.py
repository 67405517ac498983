"""Real Flightdeck replicas and gateways on a database of their own.

A module shares one fleet among its tests:

    @pytest.fixture(scope="module")
    def fleet(postgres: Postgres) -> Iterator[Fleet]:
        with new_fleet(postgres) as fleet:
            fleet.add_flightdeck().start()
            fleet.add_gateway().start()
            yield fleet

No server inherits the caller's ARRESTOR_, OTEL_ or proxy variables.
"""

import json
import secrets
import signal
import ssl
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, TypeVar

import httpx
from benchmark.processes import reserve_port, wait_for
from compatibility.admin import COOKIE, Admin
from compatibility.agent import Agent
from compatibility.deployment import Site, new_site, wait_until_ready
from compatibility.postgres import DATABASE, Postgres, program
from compatibility.upstream import Upstream, handler_for
from deploy.machine import ARRESTOR, http, listens, run, variables
from harness.background import in_background

Found = TypeVar("Found")


def wait_until(what: str, find: Callable[[], Found | None], seconds: float = 60) -> Found:
    """Returns the first answer of `find` that is neither None, false nor empty."""
    answers: list[Found] = []

    def is_found() -> bool:
        if answer := find():
            answers.append(answer)
        return bool(answers)

    wait_for(what, is_found, seconds, pause=0.05)
    return answers[0]


class Server:
    """An `arrestor` process. It keeps its ports when stopped, and takes changes at its next start."""

    def __init__(self, name: str, site: Site, command: str, variables: Mapping[str, str]) -> None:
        self._process = site.process(name)
        self._command = command
        self.name = name
        self.port = self._process.port
        self.url = self._process.url
        self.flags: list[str] = []
        # A crash, which leaves a gateway's spool unshipped. Set SIGTERM before a start for an orderly end.
        self.stop_signal = signal.SIGKILL
        # The fleet's own options are given here, so that a flag can override any of them.
        self.variables = {"ARRESTOR_LISTEN": str(self.port), **variables}

    def start(self) -> None:
        """Returns once it is ready. If it ends instead, raises a `Failure` with its log."""
        self.launch()
        wait_until_ready(self._process)

    def launch(self) -> None:
        """Returns once it listens."""
        self._process.start(
            ARRESTOR, self._command, *self.flags, variables=self.variables, stop=self.stop_signal
        )

    def stop(self) -> None:
        self._process.stop()

    def restart(self) -> None:
        self.stop()
        self.start()

    def log(self) -> str:
        """What it has printed since its last start."""
        return self._process.log()


class Flightdeck(Server):
    def __init__(self, name: str, site: Site, variables: Mapping[str, str]) -> None:
        super().__init__(name, site, "flightdeck", variables)
        self.internal_port = reserve_port(site.cleanup)
        self.variables["ARRESTOR_INTERNAL_LISTEN"] = str(self.internal_port)
        self.owner = self.admin(variables["ARRESTOR_OWNER_TOKEN"])

    def admin(self, token: str) -> Admin:
        return Admin(self.url, token)

    def admin_by_cookie(self, cookie: str) -> Admin:
        """`cookie` is the value of the session's cookie."""
        return SignedInAdmin(self.url, cookie)


class SignedInAdmin(Admin):
    """Calls the admin API as the console's scripts do. Its `token` is the value of the session's cookie."""

    def attempt(self, method: str, path: str, body: object = None) -> httpx.Response:
        headers = {"Cookie": f"{COOKIE}={self.token}"}
        if method != "GET":
            page = http.get(f"{self.url}/approvals", headers=headers).text
            headers["X-Csrf-Token"] = page.partition('name="csrf-token" content="')[2].partition('"')[0]
        return http.request(method, f"{self.url}/v1/admin/{path}", headers=headers, json=body)


class CountingUpstream(Upstream):
    """An MCP server at /mcp, a model under /openai/v1, agents under /agents/ and webhooks under /hooks/."""

    url: str
    port: int

    def tool_calls(self, name: str | None = None) -> list[Any]:
        """The `params` of the calls so far, of one tool or of all."""
        messages = [request.json() for request in self.received("/mcp")]
        calls = [message["params"] for message in messages if message.get("method") == "tools/call"]
        return [call for call in calls if name in (None, call["name"])]


class Fleet:
    """Nothing runs at first. What is added stops with the fleet."""

    def __init__(self, site: Site, postgres: Postgres) -> None:
        self.directory = site.directory
        self.cleanup = site.cleanup
        self.secrets = variables(run(ARRESTOR, "keygen"))
        self.flightdecks: list[Flightdeck] = []
        self.gateways: list[Server] = []
        self._site = site
        self._postgres = postgres
        self._config_file = site.directory / "config.json"
        self.configure({})

        self._database = f"fleet_{secrets.token_hex(6)}"
        self.database_url = postgres.url.removesuffix(DATABASE) + self._database
        postgres.sql(f"CREATE DATABASE {self._database}")

    @property
    def flightdeck(self) -> Flightdeck:
        return self.flightdecks[0]

    @property
    def gateway(self) -> Server:
        return self.gateways[0]

    @property
    def owner(self) -> Admin:
        return self.flightdeck.owner

    def configure(self, settings: Mapping[str, object]) -> None:
        """Replaces the install-wide settings. A running Flightdeck notices that a little later."""
        draft = self._config_file.with_suffix(".new")
        draft.write_text(json.dumps(settings))
        draft.replace(self._config_file)

    def add_flightdeck(self, *flags: str, env: Mapping[str, str] | None = None) -> Flightdeck:
        """Its URL is known before it runs. The first replica's is the public URL of all."""
        shared = {"ARRESTOR_DATABASE_URL": self.database_url, "ARRESTOR_CONFIG": str(self._config_file)}
        name = f"flightdeck-{len(self.flightdecks) + 1}"
        flightdeck = Flightdeck(name, self._site, self.secrets | shared)
        self.flightdecks.append(flightdeck)
        flightdeck.variables["ARRESTOR_PUBLIC_URL"] = self.flightdeck.url
        flightdeck.variables.update(env or {})
        flightdeck.flags.extend(flags)
        return flightdeck

    def add_gateway(self, *flags: str, env: Mapping[str, str] | None = None) -> Server:
        """It knows the replicas that have been added so far."""
        name = f"gateway-{len(self.gateways) + 1}"
        replicas = [f"http://127.0.0.1:{flightdeck.internal_port}" for flightdeck in self.flightdecks]
        own = {
            "ARRESTOR_NAME": name,
            "ARRESTOR_DATA_DIR": str(self.directory / name),
            "ARRESTOR_FLIGHTDECK": ",".join(replicas),
        }
        gateway = Server(name, self._site, "gateway", {**self.secrets, **own, **(env or {})})
        gateway.flags.extend(flags)
        self.gateways.append(gateway)
        return gateway

    def add_upstream(self, tls: ssl.SSLContext | None = None) -> CountingUpstream:
        upstream = CountingUpstream()
        upstream.port = serve_http(handler_for(upstream), self.cleanup, tls)
        upstream.url = f"{'https' if tls else 'http'}://127.0.0.1:{upstream.port}"
        self.cleanup.callback(upstream.stopping.set)
        return upstream

    def apply(self, *workspaces: Mapping[str, object]) -> None:
        """Imports a fleet file with these workspaces, and returns once the running gateways have it."""
        answer = self.owner.post("config/import", {"workspaces": workspaces})
        # One that was stopped a moment ago still counts as live.
        running = [gateway.name for gateway in self.gateways if listens("127.0.0.1", gateway.port)]
        late = set(answer["unconfirmed"]).intersection(running)
        wait_for("the gateways to have the configuration", lambda: not late or not late & self._lagging())

    def _lagging(self) -> set[str]:
        return {gateway["name"] for gateway in self.owner.items("fleet") if gateway["configurationLag"]}

    def agent(self, key: str, session: str | None = None, gateway: Server | None = None) -> Agent:
        """By default in a new session, which keeps tests apart in loop detection."""
        return Agent((gateway or self.gateway).url, key, session or f"session-{secrets.token_hex(6)}")

    def sql(self, statements: str) -> list[str]:
        """Returns the rows, with `|` between their columns."""
        return self._postgres.sql(statements, self._database)

    @contextmanager
    def locked_chains(self, workspace: str) -> Iterator[None]:
        """Another session holds the locks of the workspace's audit chains, as a long change would."""
        psql = [str(program("psql")), "--no-psqlrc", "--quiet", "--no-align", "--tuples-only"]
        lock = f"SELECT 'locked' FROM audit_chains WHERE workspace_id = '{workspace}' FOR UPDATE"
        pipe = subprocess.PIPE
        with subprocess.Popen([*psql, self.database_url], stdin=pipe, stdout=pipe, text=True) as session:
            assert session.stdin and session.stdout
            print(f"BEGIN; {lock};", file=session.stdin, flush=True)
            assert session.stdout.readline() == "locked\n"
            yield


def tool_in_background(
    agent: Agent, name: str, server: str = "crm", **arguments: object
) -> Future[httpx.Response]:
    """For a call that the gateway holds."""
    return in_background(agent.tool, name, server, **arguments)


def serve_http(
    handler: type[BaseHTTPRequestHandler], cleanup: ExitStack, tls: ssl.SSLContext | None = None
) -> int:
    """Serves on 127.0.0.1 until `cleanup` ends, and returns the port."""
    server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
    if tls:
        # A handshake in `accept` would let one silent client block all others.
        server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    cleanup.callback(server.shutdown)
    return server.server_port


@contextmanager
def start_postgres() -> Iterator[Postgres]:
    with new_site(ARRESTOR, datetime.now(timezone.utc)) as site:
        yield Postgres(site.process("postgres"), site.directory / "postgres")


@contextmanager
def new_fleet(postgres: Postgres) -> Iterator[Fleet]:
    with new_site(ARRESTOR, datetime.now(timezone.utc)) as site:
        yield Fleet(site, postgres)
