"""What an operator asks of Flightdeck, by the admin API and in a browser."""

import re
from dataclasses import dataclass
from typing import Any

import httpx
from benchmark.processes import require
from deploy.fleet import bearer
from deploy.machine import http

COOKIE = "arrestor_session"


@dataclass(frozen=True)
class Admin:
    url: str
    token: str

    def attempt(self, method: str, path: str, body: object = None) -> httpx.Response:
        return http.request(method, f"{self.url}/v1/admin/{path}", headers=bearer(self.token), json=body)

    def send(self, method: str, path: str, body: object = None) -> httpx.Response:
        """Fails unless the request succeeds."""
        answer = self.attempt(method, path, body)
        require(answer.is_success, f"{method} {path} was answered {answer.status_code}: {answer.text}")
        return answer

    def get(self, path: str) -> Any:
        return self.send("GET", path).json()

    def post(self, path: str, body: object = None) -> Any:
        return self.send("POST", path, body).json()

    def items(self, path: str, query: str = "") -> list[Any]:
        """The whole of a list, which must fit on one page."""
        page = self.get(f"{path}?limit=1000&{query}")
        require(page["nextCursor"] is None, f"{path} has several pages")
        return list(page["items"])

    def configure(self, workspace: str, settings: dict[str, object]) -> None:
        self.send("PATCH", f"workspaces/{workspace}/settings", settings)


@dataclass(frozen=True)
class Browser:
    """A person who is signed in to the console."""

    url: str
    cookie: str

    @staticmethod
    def sign_in(url: str, token: str) -> "Browser":
        # Not by the shared client, which would keep the cookie.
        answer = httpx.post(f"{url}/sign-in", data={"token": token}, trust_env=False)
        return Browser(url, answer.cookies[COOKIE])

    def open(self, path: str) -> httpx.Response:
        return http.get(f"{self.url}{path}", headers={"Cookie": f"{COOKIE}={self.cookie}"})

    def post(self, path: str) -> httpx.Response:
        """Does what a button on a page does."""
        [token] = re.findall(r'name="csrf-token" content="(\w+)"', self.open("/approvals").text)
        headers = {"Cookie": f"{COOKIE}={self.cookie}", "X-Csrf-Token": token}
        return http.post(f"{self.url}{path}", headers=headers)
