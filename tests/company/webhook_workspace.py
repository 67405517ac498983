"""A workspace that holds every call, and whose webhooks lead to stand-ins of its own."""

import re
import secrets
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from compatibility.agent import approval_id
from receivers.server import PATHS, Received, Vendors, handler_for
from receivers.teams import SIGNED_QUERY

from .fleet import Fleet, serve_http, wait_until
from .obedient_upstream import ObedientUpstream

FORMATS_FOR_PEOPLE = ["slack", "teams", "pagerduty", "opsgenie"]
FORMATS_FOR_PROGRAMS = ["json", "splunk"]
FORMATS = FORMATS_FOR_PEOPLE + FORMATS_FOR_PROGRAMS
TOKEN = "0123456789abcdef0123456789abcdef"
SECRET = "whsec_" + "c2VjcmV0" * 4


class WebhookWorkspace:
    def __init__(self, fleet: Fleet, upstream: ObedientUpstream, cleanup: ExitStack) -> None:
        """Nothing is created until `apply`, so a test can change the names first."""
        self.fleet = fleet
        self.id = f"workspace-{secrets.token_hex(4)}"
        self.key_name = "triage"
        self.server_id = "crm"
        self.rule_id = "review"
        self.agent = fleet.agent(secrets.token_hex(16))
        self.received: list[Received] = []
        self.vendors = Vendors(TOKEN, self.received.append)
        self.vendors_url = f"http://127.0.0.1:{serve_http(handler_for(self.vendors), cleanup)}"
        self._upstream = upstream
        # Otherwise its deliveries would be retried at a port that another test may get.
        cleanup.callback(lambda: fleet.owner.attempt("DELETE", f"workspaces/{self.id}"))

    def webhook(self, format: str, **changes: object) -> dict[str, object]:
        """It is named after its format, and gets requests for approval."""
        url = self.vendors_url + PATHS[format]
        destinations = {
            "json": {"url": url, "secret": SECRET},
            "slack": {"url": url},
            "teams": {"url": f"{url}?{SIGNED_QUERY}"},
            "pagerduty": {"url": url, "token": TOKEN},
            "opsgenie": {"url": url, "token": self.vendors.opsgenie.key},
            "splunk": {"url": url, "token": TOKEN},
        }
        usual = {"id": format, "format": format, "events": ["*_APPROVAL_REQUESTED"]}
        return {**usual, **destinations[format], **changes}

    def apply(
        self,
        *webhooks: Mapping[str, object],
        settings: Mapping[str, object] | None = None,
        held_planes: Iterable[str] = ("mcp", "local"),
    ) -> None:
        own_settings = {"approval.max-hold-seconds": 0, "local-tools.mode": "enforce"}
        workspace = {
            "id": self.id,
            "settings": {**own_settings, **(settings or {})},
            "keys": [{"name": self.key_name, "secret": self.agent.key}],
            "mcp-servers": [{"id": self.server_id, "url": f"{self._upstream.url}/mcp"}],
            "agents": [{"id": "pricing", "url": f"{self._upstream.url}/agents/pricing"}],
            "providers": [self._upstream.provider()],
            "policies": [{"id": self.rule_id, "planes": list(held_planes), "action": "require-approval"}],
            "webhooks": webhooks,
        }
        self.fleet.apply(workspace)

    def showing(self, names: list[str], formats: Iterable[str] = FORMATS) -> list[dict[str, object]]:
        return [self.webhook(format, **{"show-arguments": names}) for format in formats]

    def hold(self, arguments: Mapping[str, object], tool: str = "refund") -> str:
        """Returns the id of the call's approval."""
        call = {"name": tool, "arguments": arguments}
        return approval_id(self.agent.send("POST", f"/mcp/{self.server_id}/tools/call", call))

    def decide(self, approval: str, action: str) -> None:
        self.fleet.owner.post(f"approvals/{approval}/resolve?action={action}")

    def messages(self, format: str) -> list[Received]:
        return [message for message in self.received if message.vendor == format]

    def message(self, format: str, index: int = 0) -> Received:
        """Waits for it, and fails if the vendor would not have passed it on."""
        message = wait_until(f"a message to {format}", lambda: self.messages(format)[index:])[0]
        assert message.outcome.problem is None, f"{format}: {message.outcome.problem}"
        return message

    def deliveries(self, format: str) -> list[Any]:
        """Newest first."""
        return self.fleet.owner.items(f"workspaces/{self.id}/webhooks/{format}/deliveries")

    def attempted_delivery(self, format: str) -> Any:
        """The newest delivery, once an attempt at it has been answered."""

        def attempted() -> list[Any]:
            return [delivery for delivery in self.deliveries(format)[:1] if delivery["lastStatus"]]

        return wait_until(f"an attempt to reach {format}", attempted)[0]

    def await_deliveries(self, format: str) -> None:
        """Fails unless all have been delivered in the end."""

        def statuses() -> set[str]:
            return {delivery["status"] for delivery in self.deliveries(format)}

        wait_until(f"the deliveries to {format} to end", lambda: "pending" not in statuses())
        assert statuses() == {"delivered"}, self.deliveries(format)

    def redeliver(self, format: str) -> None:
        delivery = self.attempted_delivery(format)["id"]
        self.fleet.owner.post(f"workspaces/{self.id}/webhooks/{format}/deliveries/{delivery}/redeliver")


def shown_arguments(message: Received) -> dict[str, str]:
    """The arguments as a person reads them, or as a program finds them."""
    if message.vendor in FORMATS_FOR_PROGRAMS:
        [body] = message.request.values()
        event = body["event"] if message.vendor == "splunk" else body
        return dict(event["data"].get("arguments", {}))
    facts = [re.fullmatch(r"Argument (.+?): (.*)", line) for line in message.outcome.lines]
    return {fact[1]: fact[2] for fact in facts if fact}


def links(message: Received) -> list[str]:
    """The approve link and then the deny link, if it has them."""
    if message.vendor == "json":
        data = message.request.json()["data"]
        return [data[name] for name in ("approveUrl", "denyUrl") if name in data]
    found = re.findall(r"http://127\.0\.0\.1:\d+/links/[\w.-]+", " ".join(message.outcome.live))
    return list(dict.fromkeys(found))
