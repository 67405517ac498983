"""`arrestor dev` on its embedded database, whose whole data directory is recorded."""

import json
import lzma
import re
import signal
import tarfile
from pathlib import Path

from benchmark.processes import reserve_port, wait_for
from deploy.machine import variables

from . import answers
from .admin import Admin
from .agent import ALLOWED, Agent, approval_id
from .deployment import Site, wait_until_shipped
from .fleet import APPROVALS, WEBHOOKS, key, workspace
from .recording import Recording

ARCHIVE = "dev.tar.xz"
# Each start gives the demo's upstreams a new port and records that, so the tests ask about this workspace.
WORKSPACE = "acme"
QUESTIONS = [
    *(f"{path}?workspace_id={WORKSPACE}" for path in answers.CALL_LISTS),
    *(f"{path}?workspace_id={WORKSPACE}" for path in ("sessions", "approvals", "usage", "audit/events")),
    f"config/export?workspace_id={WORKSPACE}",
    "workspaces",
    "workspaces/demo/keys",
    "revocations",
]


class Dev:
    def __init__(self, site: Site) -> None:
        """Starts it on the directory `dev` of the site, which may exist already."""
        self.directory = site.directory / "dev"
        self.gateway = site.process("dev")
        flightdeck_port = reserve_port(site.cleanup)
        flags = [f"--listen={self.gateway.port}", f"--flightdeck-listen={flightdeck_port}", "--data-dir=dev"]
        self.gateway.start(site.binary, "dev", *flags, stop=signal.SIGTERM)
        wait_for("`arrestor dev` to be ready", self._is_ready)

        self.secrets = variables((self.directory / "secrets.env").read_text())
        self.admin = Admin(f"http://127.0.0.1:{flightdeck_port}", self.secrets["ARRESTOR_OWNER_TOKEN"])
        self.agent = Agent(self.gateway.url, key(WORKSPACE))

    def _is_ready(self) -> bool:
        self.gateway.require_listening()
        return "\nReady.\n" in self.gateway.log()

    def sign_in_link(self) -> str:
        """The path of the link that it printed."""
        [path] = re.findall(r"/sign-in/link/\S+", self.gateway.log())
        return str(path)


def record(site: Site, recording: Recording) -> None:
    dev = Dev(site)
    own = workspace(WORKSPACE, {**APPROVALS, "budget.session-calls": 3}) | {"webhooks": WEBHOOKS[:1]}
    dev.admin.post("config/import", {"workspaces": [own]})
    assert dev.agent.in_session("spent").call_every_plane() == ALLOWED
    pending = approval_id(dev.agent.in_session("pending").tool("payment_refund"))
    dev.admin.post(f"sessions/killed/kill?workspace_id={WORKSPACE}&wait=true", {"ttlSeconds": 0})
    wait_until_shipped(dev.gateway)

    facts = {
        "sign-in link": dev.sign_in_link(),
        "pending approval": pending,
        "checkpoints": dev.admin.get("audit/checkpoint"),
        "answers": {path: answers.read(dev.admin, path) for path in QUESTIONS},
    }
    recording.write_text("dev.json", json.dumps(facts, indent=1) + "\n")
    dev.gateway.stop()
    pack(dev.directory, recording.path(ARCHIVE))


def pack(directory: Path, archive: Path) -> None:
    def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        return member

    # The large dictionary of this preset notices that Postgres's three databases are nearly the same.
    with lzma.open(archive, "wb", preset=9) as packed, tarfile.open(fileobj=packed, mode="w") as tar:
        tar.add(directory, "dev", filter=without_owner)


def unpack(recording: Recording, site: Site) -> None:
    with tarfile.open(recording.path(ARCHIVE)) as tar:
        tar.extractall(site.directory, filter="tar")
