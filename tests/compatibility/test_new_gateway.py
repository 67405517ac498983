"""A gateway with an empty directory, which learns everything from a released database."""

import shutil
from collections.abc import Iterator
from datetime import datetime, timezone

import pytest
from deploy.machine import ARRESTOR, http
from standardwebhooks import Webhook

from . import checks, fleet
from .agent import Agent, approval_id, code
from .deployment import Deployment
from .fleet import BUDGETS, key
from .recording import Recording
from .upstream import Upstream


@pytest.fixture(scope="module")
def upgraded(recording: Recording, upstream: Upstream) -> Iterator[Deployment]:
    with recording.open(ARRESTOR) as deployment:
        shutil.rmtree(deployment.gateway_directory)
        deployment.start_flightdeck()
        deployment.start_gateway()
        yield deployment


@pytest.fixture
def agent(upgraded: Deployment) -> Agent:
    return Agent(upgraded.gateway.url, key("acme"))


def test_stops_are_in_force(agent: Agent) -> None:
    checks.assert_stops_are_in_force(agent)


def test_keys_are_accepted(agent: Agent, recording: Recording) -> None:
    checks.assert_keys_are_accepted(agent, recording)


def test_upstreams_get_their_credentials(agent: Agent, upstream: Upstream) -> None:
    checks.assert_upstreams_get_their_credentials(agent, upstream)


def test_rules_are_in_force(agent: Agent, upstream: Upstream) -> None:
    checks.assert_rules_are_in_force(agent, upstream)


def test_sealed_values_open(agent: Agent, recording: Recording, upstream: Upstream) -> None:
    checks.assert_sealed_values_open(agent, recording, upstream)


@pytest.mark.parametrize("budget", BUDGETS)
def test_budgets_stay_used_up(agent: Agent, budget: str) -> None:
    spender = agent.with_key(key(budget))
    assert code(spender.in_session("spent").chat()) == "budget_exceeded"
    in_a_new_session = "ok" if budget.startswith("session-") else "budget_exceeded"
    assert code(spender.in_session("new").chat()) == in_a_new_session


def test_a_retry_joins_its_open_approval(upgraded: Deployment, agent: Agent, recording: Recording) -> None:
    session = agent.in_session("pending")
    approval = recording.held("pending approval")
    assert approval_id(session.tool("payment_refund")) == approval
    upgraded.admin.post(f"approvals/{approval}/resolve?action=approve")
    assert code(session.tool("payment_refund")) == "ok"


def test_an_unused_grant_is_used_once(agent: Agent) -> None:
    session = agent.in_session("unused-grant")
    assert code(session.tool("payment_refund")) == "ok"
    assert code(session.tool("payment_refund")) == "mcp_approval_pending"


def test_a_used_grant_stays_used(agent: Agent) -> None:
    assert code(agent.in_session("heard-approve").tool("payment_refund")) == "mcp_approval_pending"


def test_an_unheard_denial_answers_the_retry(agent: Agent) -> None:
    assert code(agent.in_session("unheard-denial").tool("payment_refund")) == "mcp_approval_denied"


def test_a_link_that_was_sent_still_decides(upgraded: Deployment, recording: Recording) -> None:
    link = upgraded.admin.url + recording.held("approve link")
    assert "payment_refund" in http.get(link).text
    assert http.post(link).is_success
    approval = upgraded.admin.get(f"approvals/{recording.held('linked approval')}")
    assert approval["status"] == "approved"
    assert approval["decidedBy"] == "link:ops"


def test_webhooks_are_sent_with_their_secrets(upgraded: Deployment, upstream: Upstream) -> None:
    for webhook in fleet.WEBHOOKS:
        delivery = upgraded.admin.post(f"workspaces/acme/webhooks/{webhook['id']}/test")
        assert delivery["status"] == "delivered"

    assert upstream.received(fleet.SLACK_PATH)
    assert upstream.received("/hooks/pagerduty")[-1].json()["routing_key"] == fleet.PAGERDUTY_KEY
    assert upstream.received("/hooks/splunk")[-1].headers["authorization"] == f"Splunk {fleet.SPLUNK_TOKEN}"

    signed = upstream.received("/hooks/json")[-1]
    sent_at = datetime.fromtimestamp(int(signed.headers["webhook-timestamp"]), timezone.utc)
    # The library's `verify` would compare that time with the real clock.
    signature = Webhook(fleet.WEBHOOK_SECRET).sign(
        signed.headers["webhook-id"], sent_at, signed.body.decode()
    )
    assert signed.headers["webhook-signature"] == signature
