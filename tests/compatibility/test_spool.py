"""The new gateway on a released directory, once the new Flightdeck comes up on the released database."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from benchmark.processes import wait_for
from deploy.machine import ARRESTOR

from .agent import ALLOWED, KILLED, Agent, code
from .deployment import Deployment, wait_until_shipped
from .evidence import records, verify
from .fleet import key
from .recording import Recording
from .upstream import Upstream


@pytest.fixture(scope="module")
def upgraded(recording: Recording, upstream: Upstream) -> Iterator[Deployment]:
    with recording.open(ARRESTOR) as deployment:
        deployment.start_gateway()
        assert deployment.gateway.metric("arrestor_spool_bytes") > 0
        deployment.start_flightdeck()
        wait_until_shipped(deployment.gateway)
        yield deployment


@pytest.fixture
def agent(upgraded: Deployment) -> Agent:
    return Agent(upgraded.gateway.url, key("acme"))


def stored_events(export: str) -> Counter[str]:
    return Counter(record["event"] for record in records(export).values())


def tool_calls(deployment: Deployment, session: str) -> list[Any]:
    return deployment.admin.items("mcp/tool-calls", f"session_id={session}")


def test_the_recorded_spool_was_partly_shipped(recording: Recording) -> None:
    stored = stored_events(recording.text("export.jsonl"))
    unshipped = [line for line in recording.spooled_events() if line not in stored]
    assert 0 < len(unshipped) < len(recording.spooled_events())
    assert json.loads(unshipped[-1])["type"] == "MCP_TOOL_INTENT"


def test_every_unshipped_event_is_stored_once(upgraded: Deployment, recording: Recording) -> None:
    before = stored_events(recording.text("export.jsonl"))
    after = stored_events(upgraded.admin.send("GET", "audit/export").text)
    # The first few were shipped after the backup that the scenario restores, and so were lost with it.
    spooled = [line for line in recording.spooled_events() if json.loads(line).get("sessionId") != "lost"]
    assert [line for line in spooled if after[line] != 1] == []

    new_types = {json.loads(line)["type"] for line in after - before}
    assert new_types.isdisjoint({"AUDIT_GAP", "AUDIT_RECORD_UNREADABLE"})


def test_the_shipped_files_are_deleted(upgraded: Deployment, recording: Recording) -> None:
    released = {file.name for file in recording.path("gateway/spool").iterdir()}
    spool = upgraded.gateway_directory / "spool"
    wait_for("the old files to go", lambda: released.isdisjoint(file.name for file in spool.iterdir()))


@pytest.mark.parametrize("session", ["cut-off-before-shipping", "cut-off-after-shipping"])
def test_an_intent_without_a_result_becomes_unknown(upgraded: Deployment, session: str) -> None:
    wait_for("the call to end", lambda: any(call["outcome"] for call in tool_calls(upgraded, session)))
    assert [call["outcome"] for call in tool_calls(upgraded, session)] == ["unknown"]


def test_shipped_calls_are_counted(upgraded: Deployment) -> None:
    session = upgraded.admin.get("sessions/spooled")
    assert session["callCount"] == 3
    assert session["costUsd"] == 0.2


def test_shipped_spend_counts_against_its_budget(agent: Agent) -> None:
    assert code(agent.with_key(key("session-usd")).in_session("spent-in-outage").chat()) == "budget_exceeded"


def test_the_unreported_auto_kill_is_reported(upgraded: Deployment) -> None:
    query = "session_id=auto-killed-in-outage&type=AGENT_SESSION_KILLED"
    wait_for("the auto-kill to be stored", lambda: bool(upgraded.admin.items("audit/events", query)))
    assert upgraded.admin.get("sessions/auto-killed-in-outage")["active"] is False


def test_the_list_and_the_configuration_go_on(upgraded: Deployment, agent: Agent) -> None:
    kill = upgraded.admin.post("sessions/new/kill?workspace_id=acme&wait=true")
    assert kill["confirmed"] == ["gateway-1"]
    assert agent.in_session("new").call_every_plane() == KILLED

    upgraded.admin.post("sessions/killed-for-good/revive?workspace_id=acme&wait=true")
    assert agent.in_session("killed-for-good").call_every_plane() == ALLOWED

    secret = upgraded.admin.post("workspaces/acme/keys", {"name": "new"})["secret"]
    assert code(agent.with_key(secret).tool()) == "ok"


def test_both_chains_go_on(upgraded: Deployment, agent: Agent, recording: Recording, tmp_path: Path) -> None:
    assert agent.in_session("after-the-upgrade").call_every_plane() == ALLOWED
    wait_until_shipped(upgraded.gateway)
    export = tmp_path / "export.jsonl"
    export.write_bytes(upgraded.admin.send("GET", "audit/export").content)

    new_places = records(export.read_text()).keys() - records(recording.text("export.jsonl")).keys()
    assert {chain for workspace, chain, _ in new_places if workspace == "acme"} == {"main", "a2a"}

    held = [recording.path("checkpoints.json"), recording.path("webhook-checkpoint.json")]
    verdict = verify(export, upgraded.secrets["ARRESTOR_VERIFY_KEY"], *held)
    assert verdict.returncode == 0, verdict.stderr
