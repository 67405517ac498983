"""People at the console, who sign in through a provider or with a token."""

import html
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import httpx
from compatibility.admin import COOKIE, Admin
from deploy.machine import http

from .fleet import Fleet, Flightdeck
from .identity_provider import IdentityProvider
from .vendors import Account, Vendor

# Clients that share this are cheap to make, and each has cookies of its own.
TRANSPORT = httpx.HTTPTransport()


def new_browser(flightdeck: Flightdeck) -> httpx.Client:
    return httpx.Client(base_url=flightdeck.url, transport=TRANSPORT, trust_env=False, timeout=30)


@dataclass(frozen=True)
class Person(Admin):
    """One browser that is signed in. Its `token` is the value of the session's cookie."""

    @staticmethod
    def with_token(flightdeck: Flightdeck, token: str) -> "Person":
        answer = new_browser(flightdeck).post("/sign-in", data={"token": token})
        return Person(flightdeck.url, answer.cookies[COOKIE])

    def at(self, replica: Flightdeck) -> "Person":
        return Person(replica.url, self.token)

    @property
    def cookie(self) -> dict[str, str]:
        return {"Cookie": f"{COOKIE}={self.token}"}

    @cached_property
    def csrf_token(self) -> str:
        [token] = re.findall(r'name="csrf-token" content="(\w+)"', self.open("/approvals").text)
        return str(token)

    @property
    def is_signed_in(self) -> bool:
        status = self.attempt("GET", "workspaces").status_code
        assert status in (200, 401)
        return status == 200

    def open(self, page: str) -> httpx.Response:
        return http.get(self.url + page, headers=self.cookie)

    def attempt(self, method: str, path: str, body: object = None) -> httpx.Response:
        headers = self.cookie
        if method != "GET":
            headers["X-Csrf-Token"] = self.csrf_token
        return http.request(method, f"{self.url}/v1/admin/{path}", headers=headers, json=body)


@dataclass(frozen=True)
class SignOn:
    """A Flightdeck replica with its provider."""

    flightdeck: Flightdeck
    provider: IdentityProvider

    @staticmethod
    def start(fleet: Fleet, vendor: Vendor, *flags: str) -> "SignOn":
        provider = fleet.cleanup.enter_context(IdentityProvider(vendor))
        flightdeck = fleet.add_flightdeck(*provider.flags(), *flags)
        flightdeck.start()
        return SignOn(flightdeck, provider)

    def sign_in(self, account: Account) -> Person:
        answer = self.provider.sign_in(new_browser(self.flightdeck), account)
        assert answer.is_redirect, alert_of(answer)
        return Person(self.flightdeck.url, answer.cookies[COOKIE])

    def actor(self, account: Account) -> str:
        """Signs in, and returns the name under which the audit has that."""
        self.sign_in(account)
        return str(last_event(self.flightdeck.owner, "SIGNED_IN")["actor"])

    def refusal(self, account: Account | None) -> str:
        """Fails to sign in, and returns what the page says about it."""
        answer = self.provider.sign_in(new_browser(self.flightdeck), account)
        assert answer.status_code == 401
        assert COOKIE not in answer.cookies
        return alert_of(answer)


def alert_of(page: httpx.Response) -> str:
    alerts = re.findall(r'role="alert">(.*?)</p>', page.text, re.DOTALL)
    return html.unescape(" ".join(alerts))


def last_event(owner: Admin, kind: str) -> Any:
    return owner.get(f"audit/events?type={kind}&limit=1")["items"][0]


def add_user(owner: Admin, email: str, role: str, workspace: str | None = None) -> Any:
    return owner.post("users", {"name": email, "role": role, "workspaceId": workspace})


def add_token(owner: Admin, name: str, role: str, workspace: str | None = None) -> str:
    return str(owner.post("tokens", {"name": name, "role": role, "workspaceId": workspace})["token"])
