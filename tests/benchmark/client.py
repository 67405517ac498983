"""Single requests: calls, metrics and the admin API."""

import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any
from uuid import uuid4

from .processes import Server, require
from .traffic import TOOLS, Traffic


def new_name() -> str:
    return uuid4().hex


def ask(
    server: Server, path: str, body: str | None = None, verb: str = "POST", **headers: str
) -> tuple[int, str]:
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(
            verb if body else "GET", path, body, {"Content-Type": "application/json", **headers}
        )
        response = connection.getresponse()
        return response.status, response.read().decode()


@dataclass(frozen=True)
class Answer:
    status: int
    text: str
    ms: float


@dataclass(frozen=True)
class Caller:
    """Times requests on a connection that stays open."""

    connection: HTTPConnection
    credential: str

    def ask(self, path: str, body: str | None = None, session: str = "") -> Answer:
        headers = {"Authorization": f"Bearer {self.credential}", "Content-Type": "application/json"}
        if session:
            headers["X-Session-Id"] = session
        started = time.perf_counter()
        self.connection.request("POST" if body else "GET", path, body, headers)
        response = self.connection.getresponse()
        content = response.read()
        ms = (time.perf_counter() - started) * 1000
        return Answer(response.status, content.decode(), ms)


@contextmanager
def keep_alive(server: Server, credential: str) -> Iterator[Caller]:
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=300)) as connection:
        connection.connect()
        yield Caller(connection, credential)


def send_one(server: Server, traffic: Traffic, session: str = "", tool: str = TOOLS[0]) -> tuple[int, str]:
    """One of the calls that wrk would send, by default in a new session."""
    headers = {"authorization": f"Bearer {traffic.credential}", "x_session_id": session or new_name()}
    return ask(server, traffic.path, traffic.body(tool), **headers)


def total(server: Server, name: str, label: str = "") -> float:
    """The sum of the series that have `label`. A counter may have none until it first counts."""
    status, text = ask(server, "/metrics")
    require(status == 200, f"/metrics was answered {status}")
    series = (line.rsplit(" ", 1) for line in text.splitlines() if line.startswith((f"{name} ", f"{name}{{")))
    return sum(float(value) for labels, value in series if label in labels)


def metric(server: Server, name: str, label: str = "") -> int:
    return round(total(server, name, label))


def administer(
    flightdeck: Server, keys: dict[str, str], path: str, document: object = None, verb: str = "POST"
) -> Any:
    """Without a document, it is a GET."""
    body = None if document is None else json.dumps(document)
    bearer = f"Bearer {keys['ARRESTOR_OWNER_TOKEN']}"
    status, text = ask(flightdeck, f"/v1/admin/{path}", body, verb, authorization=bearer)
    require(status == 200, f"{path} was answered {status}: {text}")
    return json.loads(text)
