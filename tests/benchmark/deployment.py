"""One Flightdeck, with a database of its own, and one gateway."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from .processes import Server, free_port, require, run, serve, wait_for
from .rig import Rig
from .traffic import HELD_TOOL, KEY, SERVER, TOOLS, Traffic

BINARY = os.environ["ARRESTOR_BIN"]
WORKSPACE = "bench"
KILLED_SESSION = "killed-session-"


def ask(
    server: Server, path: str, body: str | None = None, verb: str = "POST", **headers: str
) -> tuple[int, str]:
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(
            verb if body else "GET", path, body, {"Content-Type": "application/json", **headers}
        )
        response = connection.getresponse()
        return response.status, response.read().decode()


def metric(server: Server, name: str, label: str = "") -> int:
    """The sum of the series that have `label`. A counter may have none until it first counts."""
    status, text = ask(server, "/metrics")
    require(status == 200, f"/metrics was answered {status}")
    series = (line.rsplit(" ", 1) for line in text.splitlines() if line.startswith((f"{name} ", f"{name}{{")))
    return sum(int(value) for labels, value in series if label in labels)


def administer(
    flightdeck: Server, keys: dict[str, str], path: str, document: object = None, verb: str = "POST"
) -> Any:
    """Without a document, it is a GET."""
    body = None if document is None else json.dumps(document)
    bearer = f"Bearer {keys['ARRESTOR_OWNER_TOKEN']}"
    status, text = ask(flightdeck, f"/v1/admin/{path}", body, verb, authorization=bearer)
    require(status == 200, f"{path} was answered {status}: {text}")
    return json.loads(text)


@contextmanager
def start(role: str, log: Path, keys: dict[str, str], port: int, *flags: str) -> Iterator[Server]:
    command = (BINARY, role, f"--listen=127.0.0.1:{port}", *flags)
    with serve(*command, port=port, log=log, variables=keys) as server:
        wait_for(f"the {role} to be ready", lambda: ask(server, "/readyz")[0] == 200)
        yield server


def start_gateway(
    data: Path, keys: dict[str, str], internal_port: int, *flags: str
) -> AbstractContextManager[Server]:
    return start(
        *("gateway", data.with_suffix(".log"), keys, free_port()),
        f"--flightdeck=http://127.0.0.1:{internal_port}",
        f"--data-dir={data}",
        # Load at full speed may outrun Postgres, and a full spool refuses calls.
        "--spool-size=8GiB",
        *flags,
    )


@dataclass
class Deployment:
    home: Path
    keys: dict[str, str]
    flightdeck: Server
    internal_port: int
    gateway: Server
    # By count of sessions. A run takes up the rotation of tools where the last one left it.
    sent: Counter[int] = field(default_factory=Counter)

    def calls(self) -> int:
        return metric(self.gateway, "arrestor_calls_total")

    def successes(self) -> int:
        return metric(self.gateway, "arrestor_calls_total", 'outcome="success"')

    def events_stored(self) -> int:
        return metric(self.flightdeck, "arrestor_audit_events_stored_total")

    def require_no_refusals(self) -> None:
        refusals = re.findall(r"^arrestor_refusals_total.* [1-9].*", ask(self.gateway, "/metrics")[1], re.M)
        require(not refusals, f"calls were refused: {refusals}")

    def require_kills(self, count: int) -> None:
        rest = Traffic(rest=True)
        for number in (*range(1, count, max(1, count // 100)), count):
            session = f"{KILLED_SESSION}{number}"
            status, text = ask(
                self.gateway, rest.path, rest.body(TOOLS[0]), x_api_key=KEY, x_session_id=session
            )
            require(
                status == 403 and "mcp_session_killed" in text, f"{session} was answered {status}: {text}"
            )


@contextmanager
def deploy(rig: Rig, name: str, kills: int = 0) -> Iterator[Deployment]:
    home = rig.directory / name
    home.mkdir()
    keys = dict(line.split("=", 1) for line in run(BINARY, "keygen").splitlines())
    port, internal_port = free_port(), free_port()

    rig.sql(f"CREATE DATABASE {name}")
    with ExitStack() as stack:
        flags = (f"--internal-listen=127.0.0.1:{internal_port}", f"--database-url={rig.database_url(name)}")
        flightdeck = stack.enter_context(start("flightdeck", home / "flightdeck.log", keys, port, *flags))
        administer(flightdeck, keys, "config/import", fleet(rig.upstream))
        if kills:
            administer(flightdeck, keys, f"sessions/{KILLED_SESSION}1/kill", {"reason": "benchmark"})
            rig.sql(copies_of_the_kill(kills), name)
        gateway = stack.enter_context(start_gateway(home / "gateway", keys, internal_port))
        yield Deployment(home, keys, flightdeck, internal_port, gateway)
    # Its vacuums would disturb later sections.
    rig.sql(f"DROP DATABASE {name} WITH (FORCE)")


def fleet(upstream: Server) -> object:
    workspace = {
        "id": WORKSPACE,
        "settings": {
            "agentic.loop-detection.enabled": True,
            "agentic.loop-detection.max-calls-per-minute": 100_000,
            "approval.required-tools": HELD_TOOL,
            "approval.max-open-per-key": 100_000,
        },
        "keys": [{"name": "load", "secret": KEY}],
        "mcp-servers": [{"id": SERVER, "url": f"http://127.0.0.1:{upstream.port}/mcp"}],
    }
    return {"workspaces": [workspace]}


def copies_of_the_kill(count: int) -> str:
    """The admin API commits kills one at a time, which would take minutes."""
    return f"""
        INSERT INTO revocations (workspace_id, subject, version, entry, lapses_at)
        SELECT workspace_id, 'session ' || session, list_version + n - 1,
            jsonb_set(entry, '{{sessionId}}', to_jsonb(session)), lapses_at
        FROM revocations, deployment, generate_series(2, {count}) n, concat('{KILLED_SESSION}', n) session
        WHERE subject = 'session {KILLED_SESSION}1';
        UPDATE deployment SET list_version = list_version + {count - 1}"""
