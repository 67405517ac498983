"""Sends calls as agents would, and writes every attempt into the history."""

import json
import time
from http.client import HTTPException

from benchmark.client import ask, new_name

from .balancer import Balancer
from .calls import PENDING, Call
from .history import Attempt, History
from .replicas import Replica
from .workspaces import key_of

# A held call is answered "pending" when its gateway stops, which it should meet only once.
MOST_RETRIES = 3


def new_session(purpose: str) -> str:
    return f"{purpose}-{new_name()[:12]}"


class Agents:
    def __init__(self, balancer: Balancer, history: History) -> None:
        self._balancer = balancer
        self._history = history

    def send(self, call: Call, gateway: Replica | None = None) -> str:
        """Returns the verdict. Without a gateway, the balancer picks one."""
        if gateway:
            return self._attempt(call, gateway)
        with self._balancer.pick() as picked:
            return self._attempt(call, picked)

    def send_until_decided(self, call: Call, gateway: Replica | None = None) -> None:
        """Retries through the balancer after "pending". Any other failure stands, so that none is hidden."""
        verdict = self.send(call, gateway)
        for _ in range(MOST_RETRIES):
            if verdict != PENDING:
                return
            verdict = self.send(call)

    def _attempt(self, call: Call, gateway: Replica) -> str:
        # The audit events repeat it, which ties them to this attempt.
        trace_id = new_name()
        headers = {
            "authorization": f"Bearer {key_of(call.workspace)}",
            "x-session-id": call.session,
            "traceparent": f"00-{trace_id}-{trace_id[:16]}-00",
            "a2a-version": "1.0",
            "mcp-protocol-version": "2025-11-25",
            "accept": "application/json, text/event-stream",
        }
        path, body = call.path_and_body()
        sent_at = time.monotonic()
        try:
            verdict = call.verdict(*ask(gateway.server, path, json.dumps(body), **headers))
        except (OSError, HTTPException) as error:
            verdict = f"no answer: {error!r}"
        self._history.attempts.append(
            Attempt(call, gateway.name, trace_id, sent_at, time.monotonic(), verdict)
        )
        return verdict
