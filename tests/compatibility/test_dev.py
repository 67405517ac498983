"""The new `arrestor dev` on a released data directory. The build must have the embedded database."""

import json
from datetime import timedelta
from pathlib import Path

import httpx
from deploy.machine import ARRESTOR

from . import answers, fleet
from .admin import COOKIE
from .agent import KILLED, Agent, approval_id, code
from .deployment import new_site, wait_until_shipped
from .dev import Dev, unpack
from .evidence import verify
from .recording import Recording
from .upstream import Upstream


def test_it_opens_whole(recording: Recording, upstream: Upstream, tmp_path: Path) -> None:
    """One test, since the embedded database is slow to start and the answers must be read first."""
    recorded = recording.json("dev.json")
    with new_site(ARRESTOR, recording.time("ended") + timedelta(minutes=2)) as site:
        unpack(recording, site)
        dev = Dev(site)
        assert answers.changed_answers(dev.admin, recorded["answers"]) == []

        assert dev.agent.in_session("killed").call_every_plane() == KILLED
        assert code(dev.agent.in_session("spent").chat()) == "budget_exceeded"
        assert (
            approval_id(dev.agent.in_session("pending").tool("payment_refund"))
            == recorded["pending approval"]
        )
        assert code(dev.agent.chat()) == "ok"
        assert upstream.received("/openai/")[-1].headers["authorization"] == f"Bearer {fleet.OPENAI_KEY}"
        demo = Agent(dev.gateway.url, dev.secrets["ARRESTOR_DEMO_KEY"])
        assert code(demo.tool(invoice_id="INV-1042")) == "ok"
        assert COOKIE in httpx.get(dev.admin.url + recorded["sign-in link"], trust_env=False).cookies

        wait_until_shipped(dev.gateway)
        export = tmp_path / "export.jsonl"
        export.write_bytes(dev.admin.send("GET", "audit/export").content)
        held = tmp_path / "checkpoints.json"
        held.write_text(json.dumps(recorded["checkpoints"]))
        verdict = verify(export, dev.secrets["ARRESTOR_VERIFY_KEY"], held)
        assert verdict.returncode == 0, verdict.stderr
