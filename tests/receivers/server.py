"""Serves all the vendors on one port, each at its own path."""

import json
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler

from .exchange import Outcome, Request
from .opsgenie import ALERTS_PATH, Opsgenie
from .pagerduty import PagerDuty
from .slack import Slack
from .splunk import Splunk
from .teams import Teams

# By the webhook's format. `json` stands for a receiver of the operator's own, which takes anything.
PATHS = {
    "json": "/json",
    "slack": "/slack",
    "teams": "/workflows/1/triggers/manual/paths/invoke",
    "pagerduty": "/v2/enqueue",
    "opsgenie": ALERTS_PATH,
    "splunk": "/services/collector/event",
}


@dataclass(frozen=True)
class Received:
    vendor: str
    request: Request
    outcome: Outcome


class Vendors:
    def __init__(self, token: str, record: Callable[[Received], None]) -> None:
        """`token` is 32 hex digits. Opsgenie's key is the same, written as a UUID."""
        self.slack = Slack()
        self.teams = Teams()
        self.pagerduty = PagerDuty(token)
        self.opsgenie = Opsgenie(str(uuid.UUID(token)))
        self.splunk = Splunk(token)
        # While this is set, a load balancer answers every request with this status.
        self.outage_status: int | None = None
        self._record = record
        self._lock = threading.Lock()

    def receive(self, request: Request) -> Outcome:
        vendor = vendor_at(request.path)
        if vendor is None:
            return Outcome(404, "Not found")
        with self._lock:
            outcome = self._outcome(vendor, request)
            self._record(Received(vendor, request, outcome))
        return outcome

    def _outcome(self, vendor: str, request: Request) -> Outcome:
        if self.outage_status:
            return Outcome(self.outage_status, "The load balancer refuses", "outage")
        if vendor == "json":
            return Outcome(200, "ok")
        receivers = {
            "slack": self.slack.receive,
            "teams": self.teams.receive,
            "pagerduty": self.pagerduty.receive,
            "opsgenie": self.opsgenie.receive,
            "splunk": self.splunk.receive,
        }
        return receivers[vendor](request)


def vendor_at(path: str) -> str | None:
    if path.startswith(f"{ALERTS_PATH}/"):
        return "opsgenie"
    return next((vendor for vendor, own_path in PATHS.items() if path == own_path), None)


def handler_for(vendors: Vendors) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self) -> None:
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path, _, query = self.path.partition("?")
            outcome = vendors.receive(Request(path, query, self.headers, content))
            if isinstance(outcome.answer, str):
                content_type, reply = "text/plain", outcome.answer.encode()
            else:
                content_type, reply = "application/json", json.dumps(outcome.answer).encode()
            self.send_response_only(outcome.status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

    return Handler
