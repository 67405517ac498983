"""What operators and agents do with a running deployment."""

import itertools
import json
from dataclasses import dataclass
from typing import Any

import httpx

from .machine import ARRESTOR, Machine, http, run

# A busy machine can miss the default of 50 ms, and a gateway then judges on its own history.
PATIENT_SETTINGS = {"gateway": {"agentic": {"loop-detection": {"cluster-timeout": "10s"}}}}


def bearer(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"}


@dataclass
class Fleet:
    machine: Machine
    flightdeck: str
    gateways: list[str]
    owner_token: str
    key: str
    server: str = "crm"
    tool: str = "lookup_invoice"

    def admin(self, method: str, path: str, body: object = None) -> Any:
        url = f"{self.flightdeck}/v1/admin/{path}"
        answer = http.request(method, url, headers=bearer(self.owner_token), json=body)
        assert answer.is_success, answer.text
        return answer.json()

    def apply(self, workspace: object) -> None:
        file = self.machine.directory("operator") / "fleet.json"
        file.write_text(json.dumps({"workspaces": [workspace]}))
        run(ARRESTOR, "apply", "-f", file, "--url", self.flightdeck, "--token", self.owner_token)

    def post(self, url: str, session: str, body: object) -> httpx.Response:
        headers = {**bearer(self.key), "X-Session-Id": session, "A2A-Version": "1.0"}
        return http.post(url, headers=headers, json=body)

    def call(self, gateway: str, session: str, text: str = "INV-1042") -> httpx.Response:
        body = {"name": self.tool, "arguments": {"invoice_id": text}}
        return self.post(f"{gateway}/mcp/{self.server}/tools/call", session, body)

    def chat(self, gateway: str, session: str) -> httpx.Response:
        body = {"model": "demo-model", "messages": [{"role": "user", "content": "Hello"}]}
        return self.post(f"{gateway}/v1/chat/completions", session, body)

    def hop(self, gateway: str, session: str) -> httpx.Response:
        message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "A quote, please"}]}
        body = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
        return self.post(f"{gateway}/a2a/demo-pricing", session, body)

    def roles(self) -> list[str]:
        return sorted(gateway["clusterRole"] for gateway in self.admin("GET", "fleet")["items"])

    def wait_for_raft(self) -> None:
        self.machine.wait_for("one group", lambda: self.roles() == ["leader", "voter", "voter"])

    def assert_shared_history(self) -> None:
        """No gateway sees more than two of the five calls, and yet the fifth is refused."""
        turns = itertools.islice(itertools.cycle(self.gateways), 5)
        answers = [self.call(gateway, "looping") for gateway in turns]
        assert [answer.status_code for answer in answers] == [200, 200, 200, 200, 429], answers[0].text

    def assert_kill_is_enforced(self) -> None:
        assert not any(map(self.is_killed, self.gateways))
        kill = self.admin("POST", "sessions/doomed/kill?wait=true")
        assert (len(kill["confirmed"]), kill["unconfirmed"]) == (len(self.gateways), [])
        assert all(map(self.is_killed, self.gateways))

    def is_killed(self, gateway: str) -> bool:
        answer = self.call(gateway, "doomed")
        return answer.status_code == 403 and answer.json()["error"]["code"] == "mcp_session_killed"
