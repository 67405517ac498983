"""Sends requests to Flightdeck, and notes each answer that breaks the description."""

from typing import Any

import requests
from deploy.fleet import bearer
from schemathesis import Case, checks
from schemathesis.core import NotSet
from schemathesis.core.failures import FailureGroup

from .confine import confine
from .stage import Stage

CHECKS = [
    checks.not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]


class Client:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._session = requests.Session()
        # The caller's proxy settings must not take the requests elsewhere.
        self._session.trust_env = False
        # The first example of each kind of fault.
        self.faults: dict[str, str] = {}

    def close(self) -> None:
        self._session.close()

    def send(self, case: Case[Any], token: str) -> tuple[int, str]:
        """Returns the status, and the request and its answer as text. Every request must be sent by this."""
        if not isinstance(case.body, NotSet):
            case.body = confine(case.body, self._stage.mock_url)
        answer = case.call(self._stage.admin.url, self._session, bearer(token), allow_redirects=False)
        request = answer.request
        exchange = (
            f"{request.method} {request.path_url} {request.body or ''!r:.1500}\n"
            f"-> {answer.status_code} {answer.content.decode(errors='replace'):.500}"
        )
        try:
            case.validate_response(answer, checks=CHECKS)
        except FailureGroup as group:
            for failure in group.exceptions:
                kind = f"{failure.title}, {case.operation.label}, status {answer.status_code}"
                headline = failure.message.partition("\n")[0]
                self.faults.setdefault(kind + headline, f"{kind}\n{failure.message:.1000}\n{exchange}")
        return answer.status_code, exchange
