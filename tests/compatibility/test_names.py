"""Public names may be added, but none may go. The later tests take one away, to show that it is missed."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

import pytest
from deploy.machine import ARRESTOR, REPO, http, run

from . import names, scenario
from .agent import Agent
from .deployment import Deployment
from .fleet import key
from .names import commands, manual, metrics, openapi, protobuf, routes, spellings
from .recording import Recording
from .upstream import Upstream


@pytest.fixture(scope="module")
def present(upstream: Upstream) -> set[str]:
    with scenario.play(ARRESTOR, upstream) as stage:
        found = names.of_running_servers(stage)
        scenario.end_with_an_outage(stage)
        return found | names.of_events(stage) | names.of_files(ARRESTOR, REPO)


def test_every_released_name_remains(recording: Recording, present: set[str]) -> None:
    assert names.lost(recording.text("names.txt"), present) == []


def test_a_lost_name_is_reported(recording: Recording, present: set[str]) -> None:
    name = "event MCP_TOOL_RESULT has .data.outcome"
    assert name in names.lost(recording.text("names.txt"), present - {name})


def missed(before: Iterable[str], after: Iterable[str]) -> set[str]:
    return set(before) - set(after)


def test_a_field_of_the_api_is_missed() -> None:
    text = (REPO / "docs/openapi.json").read_text()
    renamed = text.replace('"ttlSeconds"', '"seconds"')
    lost = missed(openapi.names(json.loads(text)), openapi.names(json.loads(renamed)))
    assert "api POST /v1/admin/sessions/{id}/kill takes .ttlSeconds" in lost


def test_a_flag_and_its_variable_are_missed() -> None:
    text = run(ARRESTOR, "gateway", "--help")
    renamed = text.replace("--spool-size", "--spool").replace("ARRESTOR_DATA_DIR", "ARRESTOR_DIR")
    assert missed(commands.of_help("gateway", text), commands.of_help("gateway", renamed)) == {
        "gateway --spool-size",
        "gateway --spool-size or $ARRESTOR_SPOOL_SIZE",
        "gateway --data-dir or $ARRESTOR_DATA_DIR",
    }


def test_a_renumbered_grpc_field_is_missed() -> None:
    text = (REPO / "proto/flightdeck.proto").read_text()
    renumbered = text.replace("uint64 offset = 3", "uint64 offset = 99")
    lost = missed(protobuf.names(text), protobuf.names(renumbered))
    assert lost == {"grpc arrestor.flightdeck.v1.Shipment uint64 offset = 3"}


def test_a_changed_status_is_missed(tmp_path: Path) -> None:
    shutil.copytree(REPO / "docs", tmp_path / "docs")
    page = tmp_path / "docs/errors.md"
    page.write_text(page.read_text().replace("`mcp_audit_spool_full` | 503", "`mcp_audit_spool_full` | 507"))
    lost = missed(manual.error_codes(REPO), manual.error_codes(tmp_path))
    assert lost == {"documented gateway error mcp_audit_spool_full has status 503 and number -31011"}


def test_the_servers_deny_names_that_they_lack(stopped: Deployment) -> None:
    stopped.start_flightdeck()
    stopped.start_gateway()
    agent = Agent(stopped.gateway.url, key("acme"))
    assert not routes.gateway_serves(agent, "GET /v1/made-up")
    assert not routes.gateway_knows_a2a_method(agent, "MadeUp")
    assert not routes.flightdeck_knows(stopped.admin.url, "GET /sign-in/made-up")
    assert not routes.flightdeck_knows(stopped.admin.url, "PUT /sign-in")
    assert not spellings.accepts(stopped.admin, {"settings": {"pii.action": "made-up"}})
    assert not spellings.accepts(stopped.admin, {"madeUp": []})
    assert not spellings.accepts_policy_variable(stopped.admin, "made_up")
    assert not spellings.names_the_session(agent, "x-made-up", "killed-for-good")

    scrape = http.get(f"{stopped.gateway.url}/metrics").text
    relabelled = scrape.replace("outcome=", "result=")
    lost = missed(metrics.names("gateway", scrape), metrics.names("gateway", relabelled))
    assert "metric gateway arrestor_calls_total outcome=success" in lost
