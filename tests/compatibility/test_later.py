"""What was to end or fall due after the recording does so on time, and what was to last does last."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from benchmark.processes import wait_for
from deploy.machine import ARRESTOR, http

from .admin import Admin, Browser
from .agent import ALLOWED, KILLED, Agent, code
from .deployment import Deployment
from .fleet import SLACK_PATH, key
from .recording import Recording
from .upstream import Upstream


@contextmanager
def upgraded_after(recording: Recording, days: int) -> Iterator[tuple[Deployment, Agent]]:
    with recording.open(ARRESTOR, timedelta(days=days, hours=1)) as deployment:
        deployment.start_flightdeck()
        deployment.start_gateway()
        yield deployment, Agent(deployment.gateway.url, key("acme"))


def test_the_next_day(recording: Recording, upstream: Upstream) -> None:
    with upgraded_after(recording, days=1) as (deployment, agent):
        for session in ("killed-for-a-day", "auto-killed", "auto-killed-in-outage"):
            assert agent.in_session(session).call_every_plane() == ALLOWED, session
        assert code(agent.with_key(key("daily-usd")).chat()) == "ok"
        assert code(agent.with_key(key("monthly-usd")).chat()) == "budget_exceeded"

        admin = deployment.admin
        approval = f"approvals/{recording.held('pending approval')}"
        wait_for("the approval to time out", lambda: admin.get(approval)["status"] == "timed_out")
        assert code(agent.in_session("unused-grant").tool("payment_refund")) == "mcp_approval_pending"
        assert http.post(admin.url + recording.held("approve link")).status_code == 410
        assert Browser(admin.url, recording.held("user cookie")).open("/approvals").is_redirect
        assert Admin(admin.url, recording.held("expiring token")).attempt("GET", "sessions").is_success

        wait_for("the pending deliveries", lambda: len(upstream.received(SLACK_PATH)) == 2)


def test_ten_years_on(recording: Recording, upstream: Upstream) -> None:
    with upgraded_after(recording, days=3653) as (deployment, agent):
        assert agent.in_session("killed-for-good").call_every_plane() == KILLED
        assert code(agent.with_key(key("acme", "revoked")).tool()) == "invalid_api_key"
        assert code(agent.with_key(key("disabled")).tool()) == "mcp_workspace_disabled"
        assert code(agent.with_key(key("session-usd")).in_session("spent").chat()) == "budget_exceeded"

        assert code(agent.with_key(key("monthly-usd")).chat()) == "ok"
        assert code(agent.with_key(key("acme", "expiring")).tool()) == "invalid_api_key"
        expired = Admin(deployment.admin.url, recording.held("expiring token"))
        assert expired.attempt("GET", "sessions").status_code == 401
