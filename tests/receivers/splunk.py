"""Splunk's HTTP Event Collector."""

import re
from dataclasses import dataclass
from typing import Any

from .exchange import Outcome, Request
from .shapes import ANY_NUMBER, GUID, fault

# The default of older Splunk versions. Newer ones take more.
MAX_BYTES = 1_000_000
EVENT = {
    "event": [str, dict],
    "time?": [int, float, r"\d+(\.\d+)?"],
    "fields?": dict,
    "host?": str,
    "source?": str,
    "sourcetype?": str,
    "index?": str,
}
SCALAR = [str, int, float, bool]
INDEXED_FIELD = [*SCALAR, (SCALAR, ANY_NUMBER)]
# The status and the text of each code.
ERRORS = {
    2: (401, "Token is required"),
    3: (401, "Invalid authorization"),
    4: (403, "Invalid token"),
    5: (400, "No data"),
    6: (400, "Invalid data format"),
    7: (400, "Incorrect index"),
    10: (400, "Data channel is missing"),
    11: (400, "Invalid data channel"),
    12: (400, "Event field is required"),
    13: (400, "Event field cannot be blank"),
    14: (400, "ACK is disabled"),
    15: (400, "Error in handling indexed fields"),
    16: (400, "Query string authorization is not enabled"),
    21: (400, "Invalid token"),
    22: (400, "Token disabled"),
}


@dataclass
class Splunk:
    token: str
    # A token with indexer acknowledgement demands a channel.
    acknowledges: bool = False
    # The code with which it refuses every request, such as 7 while the token's index is wrong.
    error_code: int | None = None
    _next_ack_id: int = 0

    def receive(self, request: Request) -> Outcome:
        if refused := self._check_head(request):
            return refused
        if self.error_code:
            return refusal(self.error_code)
        batch = request.values()
        if not batch:
            return refusal(5)
        for index, item in enumerate(batch):
            if refused := check_event(item, index):
                return refused

        answer = {"text": "Success", "code": 0}
        if self.acknowledges:
            answer["ackId"] = self._next_ack_id
            self._next_ack_id += 1
        return Outcome(200, answer)

    def _check_head(self, request: Request) -> Outcome | None:
        size = len(request.content)
        if size > MAX_BYTES:
            words = f"Content-Length of {size} too large (maximum is {MAX_BYTES})"
            return Outcome(413, words, words)
        authorization = request.headers["Authorization"]
        if not authorization:
            return refusal(2)
        if not authorization.startswith("Splunk "):
            return refusal(3)
        if authorization != f"Splunk {self.token}":
            return refusal(4)
        channel = request.headers["X-Splunk-Request-Channel"]
        if channel is None:
            return refusal(10) if self.acknowledges else None
        return None if re.fullmatch(GUID, channel) else refusal(11)


def check_event(item: Any, index: int) -> Outcome | None:
    if isinstance(item, dict) and "event" not in item:
        return refusal(12, index)
    if isinstance(item, dict) and item["event"] in ("", None, {}):
        return refusal(13, index)
    if problem := fault(item, EVENT, f"body[{index}]"):
        return refusal(6, index, problem)
    if any(fault(value, INDEXED_FIELD) for value in item.get("fields", {}).values()):
        return refusal(15, index)
    return None


def refusal(code: int, index: int | None = None, problem: str | None = None) -> Outcome:
    status, text = ERRORS[code]
    answer = {"text": text, "code": code}
    if index is not None:
        answer["invalid-event-number"] = index
    return Outcome(status, answer, problem or text)
