"""PagerDuty's Events API v2."""

import re
import uuid
from dataclasses import dataclass

from .exchange import Outcome, Request
from .shapes import ANY_NUMBER, URL, fault

ROUTING_KEY = "[A-Za-z0-9]{32}"
DEDUP_KEY = ".{1,255}"
PAYLOAD = {
    "summary": r"(?=\s*\S).{1,1024}",
    "source": r"\s*\S.*",
    "severity": "critical|error|warning|info",
    "component?": str,
    "group?": str,
    "class?": str,
    "custom_details?": dict,
    "timestamp?": r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:?\d\d)",
}
ANY_EVENT = {
    "routing_key": ROUTING_KEY,
    "client?": str,
    "client_url?": URL,
    "links?": ({"href": URL, "text?": str}, ANY_NUMBER),
    "images?": ({"src": "https://.+", "href?": URL, "alt?": str}, ANY_NUMBER),
}
TRIGGER = {"event_action": "trigger", "dedup_key?": DEDUP_KEY, "payload": PAYLOAD, **ANY_EVENT}
RESOLVE = {"event_action": "acknowledge|resolve", "dedup_key": DEDUP_KEY, "payload?": PAYLOAD, **ANY_EVENT}


@dataclass
class PagerDuty:
    routing_key: str

    def receive(self, request: Request) -> Outcome:
        event = request.json()
        if len(request.content) > 512_000:
            return invalid("body exceeds 512 KB")
        if problem := fault(event, [TRIGGER, RESOLVE]):
            return invalid(problem)
        if event["routing_key"] != self.routing_key:
            return Outcome(400, "Invalid routing key", "wrong routing key")

        payload = event.get("payload", {})
        texts = [payload.get("summary", "")]
        texts += [f"{label}: {text}" for label, text in payload.get("custom_details", {}).items()]
        text = "\n".join(texts)
        live = [link["href"] for link in event.get("links", [])] + re.findall(r"\w+://\S+", text)
        dedup_key = event.get("dedup_key", uuid.uuid4().hex)
        answer = {"status": "success", "message": "Event processed", "dedup_key": dedup_key}
        return Outcome(202, answer, lines=text.splitlines(), live=live)


def invalid(problem: str) -> Outcome:
    answer = {"status": "invalid event", "message": "Event object is invalid", "errors": [problem]}
    return Outcome(400, answer, problem)
