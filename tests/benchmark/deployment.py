"""One Flightdeck, with a database of its own, and one gateway."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from .client import administer, ask, metric, send_one
from .database import Database, connect
from .fleet import fleet
from .processes import Server, free_port, require, run, serve, wait_for
from .proofs import require_policies
from .rig import Rig
from .traffic import Route, Traffic

BINARY = os.environ["ARRESTOR_BIN"]
RELEASED_BINARY = os.environ.get("ARRESTOR_RELEASED_BIN")
KILLED_SESSION = "killed-session-"
EVENTS_PER_CALL = 2


def both_builds() -> dict[str, str]:
    """The binaries of this build and of the release, by name."""
    require(RELEASED_BINARY is not None, "set ARRESTOR_RELEASED_BIN to a build of the released commit")
    return {"this": BINARY, "release": str(RELEASED_BINARY)}


@contextmanager
def start(
    role: str, log: Path, keys: dict[str, str], port: int, *flags: str, binary: str = BINARY
) -> Iterator[Server]:
    command = (binary, role, f"--listen=127.0.0.1:{port}", *flags)
    with serve(*command, port=port, log=log, variables=keys) as server:
        wait_for(f"the {role} to be ready", lambda: ask(server, "/readyz")[0] == 200)
        yield server


@contextmanager
def start_gateway(
    data: Path, keys: dict[str, str], internal_port: int, *flags: str, binary: str = BINARY
) -> Iterator[Server]:
    with start(
        *("gateway", data.with_suffix(".log"), keys, free_port()),
        f"--flightdeck=http://127.0.0.1:{internal_port}",
        f"--data-dir={data}",
        # Load at full speed may outrun Postgres, and a full spool refuses calls.
        "--spool-size=8GiB",
        *flags,
        binary=binary,
    ) as gateway:
        require_policies(gateway)
        yield gateway


@dataclass
class Deployment:
    home: Path
    keys: dict[str, str]
    flightdeck: Server
    internal_port: int
    gateway: Server
    database: Database
    # By count of sessions. A run takes up the rotation of tools where the last one left it.
    sent: Counter[int] = field(default_factory=Counter)

    def calls(self) -> int:
        return metric(self.gateway, "arrestor_calls_total")

    def successes(self) -> int:
        return metric(self.gateway, "arrestor_calls_total", 'outcome="success"')

    def events_stored(self) -> int:
        return metric(self.flightdeck, "arrestor_audit_events_stored_total")

    def refusals(self) -> int:
        return metric(self.gateway, "arrestor_refusals_total")

    def redactions(self) -> int:
        return metric(self.gateway, "arrestor_content_findings_total", 'action="redact"')

    def events_due(self) -> int:
        """A call has an intent and a result. A redaction, and a probe that is refused, have one event."""
        return EVENTS_PER_CALL * self.calls() + self.redactions() + self.refusals()

    def require_kills(self, count: int) -> None:
        for number in (*range(1, count, max(1, count // 100)), count):
            session = f"{KILLED_SESSION}{number}"
            status, text = send_one(self.gateway, Traffic(Route.REST), session)
            require(
                status == 403 and "mcp_session_killed" in text, f"{session} was answered {status}: {text}"
            )


@contextmanager
def deploy(
    rig: Rig,
    name: str,
    kills: int = 0,
    settings: Mapping[str, object] | None = None,
    gateway_binary: str | None = None,
    issuers: Sequence[object] = (),
    binary: str = BINARY,
) -> Iterator[Deployment]:
    """The gateway is of the same build as Flightdeck, unless `gateway_binary` names another."""
    home = rig.new_home(name)
    keys = dict(line.split("=", 1) for line in run(binary, "keygen").splitlines())
    port, internal_port = free_port(), free_port()

    rig.sql(f"CREATE DATABASE {name}")
    with ExitStack() as stack:
        flags = (f"--internal-listen=127.0.0.1:{internal_port}", f"--database-url={rig.database_url(name)}")
        flightdeck = stack.enter_context(
            start("flightdeck", home / "flightdeck.log", keys, port, *flags, binary=binary)
        )
        administer(flightdeck, keys, "config/import", fleet(rig, settings or {}, issuers))
        if kills:
            administer(flightdeck, keys, f"sessions/{KILLED_SESSION}1/kill", {"reason": "benchmark"})
            rig.sql(copies_of_the_kill(kills), name)
        gateway = stack.enter_context(
            start_gateway(home / "gateway", keys, internal_port, binary=gateway_binary or binary)
        )
        database = stack.enter_context(connect(rig.postgres, name))
        yield Deployment(home, keys, flightdeck, internal_port, gateway, database)
    # Its vacuums would disturb later sections.
    rig.sql(f"DROP DATABASE {name} WITH (FORCE)")


def copies_of_the_kill(count: int) -> str:
    """The admin API commits kills one at a time, which would take minutes."""
    return f"""
        INSERT INTO revocations (workspace_id, subject, version, entry, lapses_at)
        SELECT workspace_id, 'session ' || session, list_version + n - 1,
            jsonb_set(entry, '{{sessionId}}', to_jsonb(session)), lapses_at
        FROM revocations, deployment, generate_series(2, {count}) n, concat('{KILLED_SESSION}', n) session
        WHERE subject = 'session {KILLED_SESSION}1';
        UPDATE deployment SET list_version = list_version + {count - 1}"""
