"""A workspace whose refunds need named people, on two Flightdeck replicas and a gateway."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import httpx
from compatibility.admin import Admin
from compatibility.agent import Agent, approval_id
from compatibility.fleet import WEBHOOK_SECRET
from compatibility.upstream import OPENAI_USAGE, Reply, Request, Upstream, handler_for

from .fleet import CountingUpstream, Fleet, serve_http, wait_until
from .people import Person, SignOn, add_token, add_user
from .vendors import Account, Vendor

Rule = dict[str, object]

# Users by the first part of their address, with their roles.
USERS = {"alice": "reviewer", "bob": "reviewer", "carol": "admin", "dave": "reviewer", "victor": "viewer"}
GROUP_ROLES = {"finance": "reviewer:acme", "legal": "reviewer:acme", "interns": "viewer:acme"}
KEY_NAMES = ["triage", "Alice@example.com", "release-bot"]
AUDIENCE = "https://gateway.example.com"
# A held call is answered at once, and its agent asks again.
SETTINGS = {
    "approval.max-hold-seconds": 0,
    "approval.timeout-seconds": 3600,
    "approval.default-action": "deny",
    "approval.required-tools": None,
    "agentic.loop-detection.enabled": False,
    "local-tools.mode": "enforce",
}


def rule(*approvers: str, **fields: object) -> Rule:
    """Holds refunds. An approver without a prefix is a user's first name."""
    named = [name if ":" in name else user(name) for name in approvers]
    usual: Rule = {"id": "refunds", "tools": ["refund"], "action": "require-approval"}
    return usual | ({"approvers": named} if named else {}) | fields


def user(name: str) -> str:
    return f"user:{name}@example.com"


def key(name: str) -> str:
    return f"test-only-key-of-the-caller-{name}"


def vote(voter: Admin, approval: str, action: str = "approve", reason: str | None = None) -> httpx.Response:
    return voter.attempt("POST", f"approvals/{approval}/resolve?action={action}", {"reason": reason})


def result_of_vote(voter: Admin, approval: str, action: str = "approve") -> str | int:
    """The approval's status afterwards, or the HTTP status of the refusal."""
    answer = vote(voter, approval, action)
    return str(answer.json()["status"]) if answer.is_success else answer.status_code


class RefundingModel(Upstream):
    """Answers every prompt by asking for the MCP tool `refund`, as Claude Code names it."""

    def reply(self, request: Request) -> Reply:
        function = {"name": "mcp__gw__crm__refund", "arguments": '{"amount": 50000}'}
        call = {"id": f"call_{secrets.token_hex(6)}", "type": "function", "function": function}
        message = {"role": "assistant", "content": None, "tool_calls": [call]}
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls"}
        return Reply(
            body={"id": "1", "object": "chat.completion", "choices": [choice], "usage": OPENAI_USAGE}
        )


@dataclass(frozen=True)
class HeldRefund:
    agent: Agent
    id: str

    def retry(self) -> httpx.Response:
        return refund(self.agent)


def refund(agent: Agent) -> httpx.Response:
    return agent.tool("refund", amount=50_000)


class Finance:
    def __init__(self, fleet: Fleet) -> None:
        fleet.configure({"oidc.roles": GROUP_ROLES})
        self.fleet = fleet
        self.sign_on = SignOn.start(fleet, Vendor())
        self.second_replica = fleet.add_flightdeck()
        self.second_replica.start()
        fleet.add_gateway().start()
        self.owner = fleet.owner
        self.upstream: CountingUpstream = fleet.add_upstream()
        fleet.apply(self._workspace())

        self.tokens = {"release-bot": add_token(self.owner, "release-bot", "reviewer", "acme")}
        for name, role in USERS.items():
            self.tokens[name] = add_user(self.owner, f"{name}@example.com", role, "acme")["token"]

    def _workspace(self) -> dict[str, object]:
        url = self.upstream.url
        model_port = serve_http(handler_for(RefundingModel()), self.fleet.cleanup)
        model_urls = {
            "small-model": f"{url}/openai/v1",
            "refunding-model": f"http://127.0.0.1:{model_port}/v1",
        }
        events = ["*_APPROVAL_REQUESTED"]
        return {
            "id": "acme",
            "keys": [{"name": name, "secret": key(name)} for name in KEY_NAMES],
            "issuers": [{"id": "corp", "issuer": self.sign_on.provider.issuer, "audience": AUDIENCE}],
            "mcp-servers": [{"id": "crm", "url": f"{url}/mcp"}],
            "agents": [{"id": "pricing", "url": f"{url}/agents/pricing"}],
            "providers": [
                {"id": model, "api": "openai", "url": model_url, "models": [model]}
                for model, model_url in model_urls.items()
            ],
            "webhooks": [
                {"id": "chat", "url": f"{url}/hooks/chat", "secret": WEBHOOK_SECRET, "events": events}
            ],
        }

    def enforce(self, *rules: Rule, settings: Mapping[str, object] | None = None) -> None:
        self.fleet.apply({"id": "acme", "policies": rules, "settings": {**SETTINGS, **(settings or {})}})

    def agent(self, key_name: str = "triage") -> Agent:
        return self.fleet.agent(key(key_name))

    def agent_with_token(self, claims: Mapping[str, object]) -> Agent:
        """It calls with a token of the provider through which people sign in."""
        usual = {"aud": AUDIENCE, "sub": secrets.token_hex(8)}
        return self.fleet.agent(self.sign_on.provider.sign({**usual, **claims}))

    def hold(self, agent: Agent | None = None) -> HeldRefund:
        agent = agent or self.agent()
        return HeldRefund(agent, approval_id(refund(agent)))

    def by_token(self, name: str) -> Admin:
        return self.fleet.flightdeck.admin(self.tokens[name])

    def signed_on(self, name: str, *groups: str) -> Person:
        return self.sign_on.sign_in(Account(f"{name}@example.com", list(groups)))

    def results(self, approval: str, *names: str) -> list[str | int]:
        """Each of them approves in turn, with their own token."""
        return [result_of_vote(self.by_token(name), approval) for name in names]

    def approval(self, approval: str) -> Any:
        return self.owner.get(f"approvals/{approval}")

    def voters(self, approval: str) -> list[str]:
        return [vote["by"] for vote in self.approval(approval)["votes"]]

    def refunds_sent(self) -> int:
        return len(self.upstream.tool_calls("refund"))

    def events(self, approval: str, kind: str) -> list[Any]:
        """Oldest first."""
        events = self.owner.items("audit/events", f"type={kind}")
        return [event for event in reversed(events) if event["data"]["approvalId"] == approval]

    def announcement(self, approval: str) -> Any:
        """What the webhook is told about it, with the links."""

        def find() -> Any:
            messages = [request.json()["data"] for request in self.upstream.received("/hooks/chat")]
            return next((data for data in messages if data["approvalId"] == approval), None)

        return wait_until("the approval's message", find)
