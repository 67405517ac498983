"""A workspace for one test, with what its admin and its agent do about an upstream's credentials."""

import json
import secrets
import select
import socket
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import httpx
from compatibility.admin import Admin, Browser
from compatibility.agent import code
from compatibility.postgres import Postgres, program
from deploy.machine import ARRESTOR, attempt, http, run
from receivers.opsgenie import Opsgenie
from receivers.server import PATHS, Vendors, handler_for

from .fleet import Fleet, new_fleet, serve_http, wait_until

# The usual address of a test's servers. A workspace role can name no other on loopback.
OPEN_TO_WORKSPACE_ROLES = {"outbound": {"allow-cidrs": ["127.0.0.1/32"]}}
SERVER = "mcp-servers/billing"


@contextmanager
def start_open_fleet(postgres: Postgres) -> Iterator[Fleet]:
    """One Flightdeck and one gateway, in which a workspace role may name the tests' servers."""
    with new_fleet(postgres) as fleet:
        fleet.configure(OPEN_TO_WORKSPACE_ROLES)
        fleet.add_flightdeck().start()
        fleet.add_gateway().start()
        yield fleet


class Workspace:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.id = f"acme-{secrets.token_hex(4)}"
        self.path = f"workspaces/{self.id}"
        self.key = secrets.token_hex(16)
        fleet.apply({"id": self.id, "keys": [{"name": "triage", "secret": self.key}]})
        self.admin_name = f"ada@{self.id}.example.com"
        self.admin = self.add_user(self.admin_name, "admin")

    @cached_property
    def browser(self) -> Browser:
        return Browser.sign_in(self.admin.url, self.admin.token)

    def add_user(self, name: str, role: str) -> Admin:
        user = self.fleet.owner.post("users", {"name": name, "role": role, "workspaceId": self.id})
        return self.fleet.flightdeck.admin(user["token"])

    def put_server(self, url: str, auth: Mapping[str, object] | None = None) -> httpx.Response:
        """Adds or changes the server `billing`. Without `auth`, that field is left out."""
        server = {"id": "billing", "url": url, **({"auth": auth} if auth else {})}
        return self.attempt_import({"mcp-servers": [server]})

    def attempt_import(self, fields: Mapping[str, object]) -> httpx.Response:
        return self.fleet.owner.attempt("POST", "config/import", {"workspaces": [{"id": self.id, **fields}]})

    def add_opsgenie(self) -> Opsgenie:
        """It gets an alert when an upstream needs attention, until that is connected."""
        vendors = Vendors(secrets.token_hex(16), record=lambda _: None)
        port = serve_http(handler_for(vendors), self.fleet.cleanup)
        webhook = {
            "id": "on-call",
            "format": "opsgenie",
            "url": f"http://127.0.0.1:{port}{PATHS['opsgenie']}",
            "token": vendors.opsgenie.key,
            "events": ["UPSTREAM_NEEDS_ATTENTION", "UPSTREAM_CONNECTED"],
        }
        succeeded(self.attempt_import({"webhooks": [webhook]}))
        return vendors.opsgenie

    def run_apply(self, fleet_file: str, *flags: str, **variables: str) -> subprocess.CompletedProcess[str]:
        file = self.fleet.directory / f"{self.id}.yaml"
        file.write_text(fleet_file)
        access = {"ARRESTOR_URL": self.fleet.owner.url, "ARRESTOR_TOKEN": self.fleet.owner.token}
        return attempt(ARRESTOR, "apply", "--file", file, *flags, env=access | variables)

    def export(self) -> str:
        return self.admin.send("GET", "config/export").text

    def press_connect(self) -> httpx.Response:
        return self.admin.attempt("POST", f"{self.path}/{SERVER}/connect")

    def authorization_url(self) -> str:
        return str(succeeded(self.press_connect()).json()["authorizationUrl"])

    def consent(self, answer: str = "allow") -> httpx.URL:
        """Presses Connect and answers the consent page. Returns the callback, which is not yet opened."""
        consent_page = http.get(self.authorization_url()).headers["Location"]
        assert "/consent" in consent_page, f"the request for authorization was refused: {consent_page}"
        return httpx.URL(http.post(consent_page, data={"answer": answer}).headers["Location"])

    def come_back(self, callback: httpx.URL, browser: Browser | None = None) -> httpx.Response:
        return (browser or self.browser).open(callback.raw_path.decode())

    def connect(self) -> None:
        landing = self.come_back(self.consent())
        assert landing.is_redirect, landing.text
        assert landing.headers["Location"].startswith(f"/connections?workspace_id={self.id}")

    def connection(self, upstream: str = SERVER) -> Any:
        return self.admin.get(f"{self.path}/{upstream}/connection")

    def state(self, upstream: str = SERVER) -> str:
        return str(self.connection(upstream)["state"])

    def wait_for_state(self, state: str, upstream: str = SERVER) -> None:
        wait_until(f"{upstream} to be {state}", lambda: self.state(upstream) == state)

    def events(self, event_type: str) -> list[Any]:
        return self.admin.items("audit/events", f"type={event_type}")

    def unconnected_upstreams(self) -> list[Any]:
        problems = self.admin.get("problems")["items"]
        return [problem for problem in problems if problem["kind"] == "unconnected_upstream"]

    def connections_page(self) -> str:
        return self.browser.open(f"/connections?workspace_id={self.id}").text

    def look_up(self, invoice_id: str = "INV-1") -> httpx.Response:
        return self.fleet.agent(self.key).tool("lookup_invoice", "billing", invoice_id=invoice_id)

    def wait_until_calls_pass(self) -> None:
        """A renewed token reaches the gateway a moment after Flightdeck shows it."""
        wait_until("a call to pass", lambda: code(self.look_up()) == "ok")

    def everything_kept_or_shown(self) -> dict[str, bytes]:
        """By place: the database, the servers' logs and files, and what the API and the console give."""
        upstream_form = f"/upstream?workspace_id={self.id}&plane=mcp&id=billing"
        texts = {
            "database": run(program("pg_dump"), self.fleet.database_url),
            "audit": self.admin.send("GET", "audit/export").text,
            "export": self.export(),
            "server": json.dumps(self.admin.get(f"{self.path}/{SERVER}")),
            "connection": json.dumps(self.connection()),
            "problems": json.dumps(self.admin.get("problems")),
            "connections page": self.connections_page(),
            "upstream form": self.browser.open(upstream_form).raise_for_status().text,
        }
        for server in [*self.fleet.flightdecks, *self.fleet.gateways]:
            texts[f"log of {server.name}"] = server.log()
        places = {place: text.encode() for place, text in texts.items()}
        data_directory = self.fleet.directory / self.fleet.gateway.name
        files = [path for path in data_directory.rglob("*") if path.is_file()]
        assert files, f"{data_directory} is empty"
        return places | {str(file): file.read_bytes() for file in files}

    def places_that_reveal(self, hidden: list[str]) -> list[str]:
        # Postgres dumps bytes as hex.
        spellings = [spelling.encode() for secret in hidden for spelling in (secret, secret.encode().hex())]
        places = self.everything_kept_or_shown()
        assert b"billing" in places["database"]
        return [place for place, content in places.items() if any(it in content for it in spellings)]


def succeeded(answer: httpx.Response) -> httpx.Response:
    assert answer.is_success, f"{answer.status_code}: {answer.text}"
    return answer


def message_of(answer: httpx.Response) -> str:
    """What a refusal says, from the admin API or a gateway."""
    assert answer.is_error, answer.text
    return str(answer.json()["error"]["message"])


@contextmanager
def new_workspace(fleet: Fleet) -> Iterator[Workspace]:
    workspace = Workspace(fleet)
    yield workspace
    # Otherwise Flightdeck would go on renewing its tokens at a port that is free for others.
    fleet.owner.send("DELETE", f"{workspace.path}?wait=false")


@contextmanager
def private_origin() -> Iterator[str]:
    """A listener at an address that is closed to workspace roles. It fails the test if anyone connects."""
    with socket.create_server(("127.0.0.2", 0)) as listener:
        yield f"http://127.0.0.2:{listener.getsockname()[1]}"
        visited, _, _ = select.select([listener], [], [], 0)
        assert not visited
