"""Reads all that a workspace's admin can read: every GET route, the trials and every page of the console."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import httpx
from compatibility.admin import COOKIE, Admin, Browser
from deploy.fleet import bearer
from deploy.machine import REPO, http

ROUTER = REPO / "crates/flightdeck/src/console/pages/mod.rs"
# The kind of name that a page's `id` is. These pages take other parameters too.
PAGE_IDS = {
    "/approval": "approvals",
    "/approval/arguments": "approvals",
    "/approvals/card": "approvals",
    "/call": "calls",
    "/issuer": "issuers",
    "/policy": "policies",
    "/upstream": "mcp-servers",
    "/webhook": "webhooks",
    "/webhook/deliveries": "webhooks",
}
PAGES_WITH_FILTERS = ["/sessions", "/calls", "/approvals/history", "/audit", "/spend"]
# They make a list show more than it does by default.
WIDER_VIEWS = {
    "group_by": "workspace,day,session,key,model",
    "outcome": "held,running",
    "state": "killed",
    "sort": "cost",
    "from": "2020-01-01",
}
# A trial of the first reads recent calls, and one of the second the arguments of held calls.
RULES = [{"id": "all", "action": "deny"}, {"id": "any", "when": "size(args) > 0", "action": "deny"}]
SETTINGS = {"approval.required-tools": "*", "agentic.loop-detection.repetition-threshold": 2}


@dataclass(frozen=True)
class Sight:
    path: str
    # The names that the request gave, which an answer may repeat.
    names: tuple[str, ...]
    answer: httpx.Response

    def revealed(self) -> str:
        text = self.answer.text
        for name in self.names:
            text = text.replace(name, "")
        return text

    def __str__(self) -> str:
        return f"{self.answer.request.method} {self.answer.url.raw_path.decode()}"


class Tour:
    def __init__(self, admin: Admin, workspace: str, names: Mapping[str, list[str]]) -> None:
        """`names` has what to ask for, by the collection that it is in: `sessions`, `calls` and so on."""
        self._admin = admin
        self._browser = Browser.sign_in(admin.url, admin.token)
        self._names = {**names, "workspaces": [workspace]}

    def sights(self) -> list[Sight]:
        sights = [*self._routes(), *self._pages(), *self._trials()]
        for sight in sights:
            assert sight.answer.status_code in (200, 403, 404, 410), f"{sight}: {sight.answer.text}"
        return sights

    def _routes(self) -> Iterator[Sight]:
        paths = http.get(f"{self._admin.url}/openapi.json").json()["paths"]
        for template, operations in paths.items():
            if "get" not in operations:
                continue
            # A new collection is a KeyError here until the caller names something in it.
            choices = [self._names[collection] for collection in re.findall(r"([\w-]+)/\{", template)]
            for names in itertools.product(*choices):
                path = re.sub(r"\{\w+\}", "{}", template).format(*names)
                for query in self._queries_for(operations["get"], is_list=not names):
                    answer = http.get(self._admin.url + path, params=query, headers=bearer(self._admin.token))
                    yield Sight(template, (*names, *query.values()), answer)

    def _queries_for(self, operation: Any, is_list: bool) -> list[dict[str, str]]:
        if not is_list:
            return [{}]
        parameters = {parameter["name"] for parameter in operation.get("parameters", [])}
        # Only the list of sessions takes both `state` and this order.
        if "state" not in parameters:
            parameters.discard("sort")
        return [query for query in self._filters() if query.keys() <= parameters]

    def _filters(self) -> list[dict[str, str]]:
        filters: list[dict[str, str]] = [{}, {"workspace_id": self._names["workspaces"][0]}]
        filters += [{name: value} for name, value in WIDER_VIEWS.items()]
        filters += [{"session_id": session} for session in self._names["sessions"]]
        filters += [{"key_name": key} for key in self._names["keys"]]
        filters += [{"search": name} for name in (self._names["sessions"][0], self._names["calls"][0])]
        return filters

    def _pages(self) -> Iterator[Sight]:
        paths = re.findall(r'\.route\(\s*"([^"]+)",\s*get\(', ROUTER.read_text())
        assert PAGE_IDS.keys() < set(paths)
        for path in paths:
            # That is no page, but the end of an attempt to connect an upstream.
            if path == "/oauth/callback":
                continue
            for query in self._queries_for_page(path):
                answer = self._browser.open(str(httpx.URL(path, params=query)))
                yield Sight(path, tuple(query.values()), answer)

    def _queries_for_page(self, path: str) -> list[dict[str, str]]:
        if path in PAGE_IDS:
            return [{"id": name, "plane": "mcp"} for name in self._names[PAGE_IDS[path]]]
        if path in ("/session", "/sessions/row"):
            return [{"session_id": session} for session in self._names["sessions"]]
        if path == "/caller":
            return [{"key_name": key} for key in self._names["keys"]]
        if path in PAGES_WITH_FILTERS:
            return [query for query in self._filters() if "sort" not in query]
        return [{}]

    def _trials(self) -> Iterator[Sight]:
        yield Sight("replay", (), self._admin.send("POST", "replay", {"settings": SETTINGS}))
        yield self._post_on_page("/settings/trial", SETTINGS)
        for rule in RULES:
            path = f"workspaces/{self._names['workspaces'][0]}/policy-trial"
            yield Sight("policy-trial", (), self._admin.send("POST", path, rule))
            yield self._post_on_page("/policy/trial", rule)

    def _post_on_page(self, path: str, body: object) -> Sight:
        [token] = re.findall(r'name="csrf-token" content="(\w+)"', self._browser.open("/settings").text)
        headers = {"Cookie": f"{COOKIE}={self._browser.cookie}", "X-Csrf-Token": token}
        answer = http.post(self._admin.url + path, headers=headers, json=body)
        return Sight(path, (), answer.raise_for_status())
