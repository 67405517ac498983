"""Two tenants who have the same workspace id, one after the other."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass

from compatibility.agent import approval_id, code, expect

from .fleet import Fleet, wait_until
from .obedient_upstream import ObedientUpstream, ask_for_local_call

# It is in every name and text of the predecessor's, except for the names below.
MARK = "bygone"
# Both tenants use these names.
SHARED_KEY = "worker"
KILLED_SESSION = "nightly"
BUSY_SESSION = "hourly"
# The stand-in's model calls all have 100 tokens of input and 100 of output, so each costs a dollar.
PRICES = {"priced-*": {"input": 5000, "output": 5000}}

# A trial of it warns unless a server is known to list that tool.
RULE_FOR_LISTED_TOOL = {"id": "listed", "tools": [f"{MARK}-listed"], "action": "deny"}


class Tenant:
    """Creates the workspace, with a key and an admin token."""

    def __init__(
        self, fleet: Fleet, upstream: ObedientUpstream, workspace: str, settings: Mapping[str, object]
    ) -> None:
        self.fleet = fleet
        self.workspace = workspace
        self.agent = fleet.agent(secrets.token_hex(16))
        usual_settings = {
            "approval.max-hold-seconds": 0,
            "approval.required-tools": "*refund",
            "capture.content": "all",
        }
        self.apply(
            {
                "settings": {**usual_settings, **settings},
                "keys": [{"name": SHARED_KEY, "secret": self.agent.key}],
                "mcp-servers": [{"id": "crm", "url": f"{upstream.url}/mcp"}],
                "providers": [{**upstream.provider(), "prices": PRICES}],
                "webhooks": [webhook("ops", f"{upstream.url}/hooks/{self.agent.key}")],
            }
        )
        token = {"name": f"admin-{secrets.token_hex(4)}", "role": "admin", "workspaceId": workspace}
        self.admin = fleet.flightdeck.admin(fleet.owner.post("tokens", token)["token"])

    def apply(self, parts: Mapping[str, object]) -> None:
        self.fleet.apply({"id": self.workspace, **parts})

    def spend_a_dollar(self, session: str) -> str:
        """Returns the answer's code."""
        return code(ask_for_local_call(self.agent.in_session(session), "read", {}, "priced-model"))

    def denied_approval(self) -> str:
        """Its agent has heard the denial, so it has ended."""
        agent = self.agent.in_session(f"denied-{secrets.token_hex(4)}")
        approval = approval_id(agent.tool("refund", amount=40))
        self.admin.post(f"approvals/{approval}/resolve?action=deny")
        expect(agent.tool("refund", amount=40), "mcp_approval_denied")
        return approval

    def await_shipping(self) -> None:
        """A gateway ships its events in order, so the last call is listed last."""
        session = f"last-{secrets.token_hex(4)}"
        self.agent.in_session(session).tool()
        query = f"session_id={session}&outcome=success,refused"
        wait_until("the last call to be listed", lambda: self.admin.items("calls", query))

    def delete(self) -> None:
        self.fleet.owner.send("DELETE", f"workspaces/{self.workspace}")


def webhook(name: str, url: str) -> dict[str, object]:
    return {"id": name, "url": url, "secret": "whsec_" + "c2VjcmV0" * 4, "events": ["*"]}


@dataclass(frozen=True)
class Past:
    # What there was, by the collection that it was in.
    names: dict[str, list[str]]
    # Every id of a call, trace or approval.
    ids: list[str]


def make_history(tenant: Tenant, upstream: ObedientUpstream) -> Past:
    """Leaves a marked trace of everything that a workspace can have."""
    agent = tenant.fleet.agent(secrets.token_hex(16), f"{MARK}-session")
    tenant.apply(
        {
            "keys": [{"name": f"{MARK}-key", "secret": agent.key, "budget": {"daily-calls": 50}}],
            "mcp-servers": [{"id": f"{MARK}-server", "url": f"{upstream.url}/mcp"}],
            "agents": [{"id": f"{MARK}-agent", "url": f"{upstream.url}/agents/peer"}],
            "policies": [{"id": f"{MARK}-rule", "tools": ["*delete"], "action": "deny"}],
            "webhooks": [webhook(f"{MARK}-webhook", f"{upstream.url}/hooks/{MARK}")],
        }
    )
    upstream.listed_tool = f"{MARK}-listed"
    expect(agent.send("GET", "/mcp/crm/tools/list"), "ok")
    upstream.listed_tool = "lookup_invoice"

    text = f"{MARK}-argument"
    expect(agent.tool(f"{MARK}-tool", f"{MARK}-server", text=text), "ok")
    expect(agent.tool(f"{MARK}-delete", text=text), "mcp_policy_denied")
    expect(agent.hop(f"{MARK}-agent", f"{MARK}-skill"), "ok")
    expect(ask_for_local_call(agent, f"{MARK}-local", {"text": text}, f"{MARK}-unpriced"), "ok")
    expect(ask_for_local_call(agent, f"{MARK}-local", {}, f"priced-{MARK}"), "ok")
    denied = approval_id(agent.tool(f"{MARK}-refund", text=text))
    tenant.admin.post(f"approvals/{denied}/resolve?action=deny", {"reason": f"{MARK}-denial"})
    approval_id(agent.tool(f"{MARK}-refund", text=text, still="pending"))

    use_shared_names(tenant)
    tenant.await_shipping()
    trial = f"workspaces/{tenant.workspace}/policy-trial"

    def knows_listed_tool() -> bool:
        return "Nothing named" not in tenant.admin.send("POST", trial, RULE_FOR_LISTED_TOOL).text

    wait_until("Flightdeck to hear of the listed tool", knows_listed_tool)
    calls = tenant.admin.items("calls")
    approvals = [approval["id"] for approval in tenant.admin.items("approvals")]
    one_call_of_each_kind = {(call["plane"], call["outcome"]): call["id"] for call in calls}
    names = {
        "sessions": [f"{MARK}-session", KILLED_SESSION, BUSY_SESSION],
        "keys": [f"{MARK}-key", SHARED_KEY],
        "calls": list(one_call_of_each_kind.values()),
        "approvals": approvals,
        "mcp-servers": [f"{MARK}-server", "crm"],
        "providers": ["models"],
        "agents": [f"{MARK}-agent"],
        "issuers": [f"{MARK}-issuer"],
        "policies": [f"{MARK}-rule"],
        "webhooks": [f"{MARK}-webhook", "ops"],
    }
    trace_ids = [call["traceId"] for call in calls if call["traceId"]]
    return Past(names, [call["id"] for call in calls] + trace_ids + approvals)


def use_shared_names(tenant: Tenant) -> None:
    """Leaves a session killed and the key paused. Another session is one call short of a loop."""
    killed = tenant.agent.in_session(KILLED_SESSION)
    expect(killed.tool(f"{MARK}-tool", text=f"{MARK}-argument"), "ok")
    for _ in range(2):
        assert tenant.spend_a_dollar(BUSY_SESSION) == "ok"
    busy = tenant.agent.in_session(BUSY_SESSION)
    granted = approval_id(busy.tool("refund", amount=40))
    tenant.admin.post(f"approvals/{granted}/resolve?action=approve", {"reason": f"{MARK}-grant"})
    for _ in range(4):
        expect(busy.tool("poll"), "ok")

    words = {"reason": f"{MARK}-reason", "message": f"{MARK}-message", "ttlSeconds": 0}
    tenant.admin.post(f"sessions/{KILLED_SESSION}/kill?wait=true", words)
    expect(killed.tool(), "mcp_session_killed")
    tenant.admin.post(f"workspaces/{tenant.workspace}/keys/{SHARED_KEY}/pause", words)
