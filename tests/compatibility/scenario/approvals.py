"""Approvals in every state, and decided through every channel."""

from concurrent.futures import ThreadPoolExecutor

import httpx
from benchmark.processes import require, wait_for
from deploy.machine import http

from ..admin import Browser
from ..agent import Agent, approval_id, expect, request
from .stage import Stage


def hold_on_every_plane(session: Agent) -> list[httpx.Response]:
    """Three calls that need approval."""
    return [session.tool("payment_refund"), session.chat("large-model"), session.hop(skill="refund")]


def decide(stage: Stage, approval: str, action: str) -> None:
    stage.admin.post(f"approvals/{approval}/resolve?action={action}", {"reason": "Checked the invoice"})


def link_path(stage: Stage, approval: str, field: str) -> str:
    """The approve or deny link that the JSON webhook was sent."""

    def messages() -> list[dict[str, str]]:
        sent = [webhook.json()["data"] for webhook in stage.upstream.received("/hooks/json")]
        return [data for data in sent if data.get("approvalId") == approval and field in data]

    wait_for("the webhook with the links", lambda: bool(messages()))
    return httpx.URL(messages()[0][field]).path


def decide_on_every_plane(stage: Stage) -> None:
    """The callers come back and hear the decisions."""
    for action, status in (("approve", 200), ("deny", 403)):
        session = stage.agent.in_session(f"heard-{action}")
        for held in hold_on_every_plane(session):
            decide(stage, approval_id(held), action)
        statuses = [answer.status_code for answer in hold_on_every_plane(session)]
        require(statuses == [status] * 3, f"after `{action}` the calls got {statuses}")


def leave_open(stage: Stage) -> None:
    """Leaves two approvals undecided, and a grant and a denial that their callers have yet to hear."""
    stage.held["pending approval"] = approval_id(stage.agent.in_session("pending").tool("payment_refund"))

    linked = approval_id(stage.agent.in_session("linked").tool("payment_refund", amount=10**20, note="ü\n"))
    stage.held["linked approval"] = linked
    stage.held["approve link"] = link_path(stage, linked, "approveUrl")

    granted = approval_id(stage.agent.in_session("unused-grant").tool("payment_refund"))
    reviewer = Browser(stage.admin.url, stage.held["user cookie"])
    reviewer.post(f"/v1/admin/approvals/{granted}/resolve?action=approve").raise_for_status()

    denied = approval_id(stage.agent.in_session("unheard-denial").tool("payment_refund"))
    http.post(stage.admin.url + link_path(stage, denied, "denyUrl")).raise_for_status()


def let_time_out(stage: Stage) -> None:
    for held in hold_on_every_plane(stage.agent_of("timeouts", "denied-by-default")):
        approval_id(held)
    stage.admin.configure(
        "timeouts", {"approval.default-action": "approve", "approval.max-hold-seconds": None}
    )
    expect(stage.agent_of("timeouts", "approved-by-default").tool("payment_refund"), "ok")
    pending = "workspace_id=timeouts&status=pending"
    wait_for("the approvals to time out", lambda: not stage.admin.items("approvals", pending))


def cancel_a_held_call(stage: Stage) -> None:
    stage.admin.configure("timeouts", {"approval.timeout-seconds": 3600})
    session = stage.agent_of("timeouts", "cancelled")
    with ThreadPoolExecutor() as background:
        held = background.submit(session.mcp, "/mcp/crm", request("tools/call", {"name": "payment_refund"}))
        wait_for("the call to be held", lambda: bool(stage.admin.items("approvals", "session_id=cancelled")))
        cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
        expect(session.mcp("/mcp/crm", cancel), "ok")
        expect(held.result(), "mcp_call_cancelled")


def open_too_many_approvals(stage: Stage) -> None:
    """The workspace `strict` allows one open approval."""
    session = stage.agent_of("strict", "capped")
    approval_id(session.tool("delete_invoice"))
    expect(session.tool("delete_customer"), "mcp_too_many_approvals")
