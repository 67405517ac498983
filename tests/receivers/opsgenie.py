"""The Alert API of Opsgenie, which Jira Service Management also serves."""

import html
import re
import uuid
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from .exchange import Outcome, Request
from .shapes import GUID, fault

ALERTS_PATH = "/v2/alerts"
CLOSE = {"source?": str, "user?": str, "note?": str}
ALERT = {
    "message": r"\s*\S.*",
    "alias?": ".+",
    "description?": str,
    "entity?": str,
    "details?": dict,
    "tags?": (".{1,50}", 20),
    "priority?": "P[1-5]",
    **CLOSE,
}
MAX_LENGTHS = {
    "message": 130,
    "alias": 512,
    "description": 15_000,
    "entity": 512,
    "source": 100,
    "user": 100,
    "note": 25_000,
}
MAX_LENGTH_OF_DETAILS = 8000
# The documentation says that a message may be HTML. All other texts count too, to err on the safe side.
TAG = r"</?[a-zA-Z!][^<>]*>?"
BARE_LINK = r"\w+://[^\s<>]+"


@dataclass
class Opsgenie:
    key: str
    open_aliases: set[str] = field(default_factory=set)

    def receive(self, request: Request) -> Outcome:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        if scheme == "GenieKey" and not re.fullmatch(GUID, key):
            return refusal(422, "Key format is not valid!")
        if scheme != "GenieKey" or key != self.key:
            return refusal(401, "Could not authenticate")
        if not request.is_json():
            return refusal(415, "Content type is not supported")
        if request.path == ALERTS_PATH:
            return self._create(request.json())
        if path := re.fullmatch(f"{ALERTS_PATH}/([^/]+)/close", request.path):
            return self._close(unquote(path[1]), request)
        return refusal(404, "No handler found")

    def _create(self, alert: Any) -> Outcome:
        if problem := fault(alert, ALERT) or excess(alert) or fault_in_details(alert.get("details", {})):
            return refusal(422, f"Request body is not processable: {problem}")
        self.open_aliases.add(alert.get("alias", str(uuid.uuid4())))

        texts = [alert.get(name, "") for name in ("message", "description", "note")]
        texts += [f"{label}: {text}" for label, text in alert.get("details", {}).items()]
        markup = "\n".join(texts)
        text = html.unescape(re.sub(TAG, "", markup))
        live = re.findall(TAG, markup) + re.findall(BARE_LINK, text)
        return Outcome(202, receipt(), lines=text.splitlines(), live=live)

    def _close(self, alias: str, request: Request) -> Outcome:
        body = request.json()
        if problem := fault(body, CLOSE) or excess(body):
            return refusal(422, f"Request body is not processable: {problem}")
        # Otherwise the path holds an alert's id. An alert that does not exist gets a 202 as well.
        if request.query == "identifierType=alias":
            self.open_aliases.discard(alias)
        return Outcome(202, receipt())


def length(text: str) -> int:
    """In UTF-16 units, which is the stricter reading of the documentation's "characters"."""
    return len(text.encode("utf-16-le")) // 2


def excess(body: Any) -> str | None:
    for name, most in MAX_LENGTHS.items():
        if length(body.get(name, "")) > most:
            return f"body.{name} exceeds {most} characters"
    return None


def fault_in_details(details: dict[str, Any]) -> str | None:
    if not all(isinstance(value, str) for value in details.values()):
        return "body.details must hold only strings"
    if sum(length(label + text) for label, text in details.items()) > MAX_LENGTH_OF_DETAILS:
        return f"body.details exceeds {MAX_LENGTH_OF_DETAILS} characters"
    return None


def receipt() -> dict[str, object]:
    return {"result": "Request will be processed", "took": 0.1, "requestId": str(uuid.uuid4())}


def refusal(status: int, message: str) -> Outcome:
    return Outcome(status, {"message": message, "took": 0.1, "requestId": str(uuid.uuid4())}, message)
