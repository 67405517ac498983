"""A person with roles in several workspaces has, in each of them, that role and no other."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import httpx
import pytest
from api import samples
from compatibility.admin import Admin
from compatibility.agent import approval_id, expect
from compatibility.postgres import Postgres
from deploy.machine import http

from .fleet import Fleet, new_fleet, wait_until
from .people import Person, SignOn, add_token, add_user, last_event
from .vendors import Account, Vendor

# Pat's role in each workspace, which is named after it.
PATS_ROLES = {"managed": "admin", "reviewed": "reviewer", "viewed": "viewer"}
OTHER_THAN_MANAGED = ["reviewed", "viewed", "closed"]
PAT = Account("pat@example.com", groups=["managers", "outsiders", "unmapped"])
GROUP_ROLES = {
    "managers": "admin:managed",
    "outsiders": ["reviewer:reviewed", "viewer:viewed"],
    "two-queues": "reviewer:reviewed, reviewer:viewed",
    "on-call": "developer:reviewed",
    "policies": "policy-admin",
    "project": "reviewer:temporary, viewer:viewed",
}
SHARED_SESSION = "in-every-workspace"
SETTINGS = {
    "approval.required-tools": "refund*",
    "approval.max-hold-seconds": 0,
    "approval.timeout-seconds": 3600,
    "capture.content": "all",
}


@dataclass(frozen=True)
class Workspace:
    """One of everything that a route or a page can name."""

    id: str
    session: str
    call: str
    approval: str

    @property
    def captured_text(self) -> str:
        return f"captured-in-{self.id}"


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    roles: list[str]
    takes_workspace_id: bool

    @property
    def is_about_a_workspace(self) -> bool:
        return self.takes_workspace_id or self.path.startswith("workspaces/")

    def allows_pat(self, workspace: Workspace) -> bool:
        return PATS_ROLES.get(workspace.id) in self.roles


@dataclass(frozen=True)
class Company:
    fleet: Fleet
    sign_on: SignOn
    upstream_url: str
    workspaces: dict[str, Workspace]
    operations: list[Operation]

    def attempt(self, who: Admin, operation: Operation, target: Workspace, query: str) -> httpx.Response:
        """Makes a valid request whose path and body name things of `target`."""
        names = samples.PATH_VALUES | {
            "workspaces": target.id,
            "sessions": target.session,
            "calls": target.call,
            "approvals": target.approval,
            "roles": target.id,
        }
        unknown_id = samples.PATH_VALUES["actions"]
        path = re.sub(
            r"([\w-]+)/{\w+}", lambda part: f"{part[1]}/{names.get(part[1], unknown_id)}", operation.path
        )
        if path.endswith("/resolve"):
            query += "&action=approve"
        body = None
        if operation.method not in ("GET", "DELETE"):
            sample = samples.body_for(f"{operation.method} /v1/admin/{operation.path}")
            body = adapted(sample, target.id, self.upstream_url)
        return who.attempt(operation.method, f"{path}?{query}", body)

    def changes_by_pat(self, workspace: str) -> list[str]:
        events = self.fleet.owner.items("audit/events", f"workspace_id={workspace}&actor={PAT.email}")
        return [event["type"] for event in events if event["type"] != "CONTENT_READ"]


def adapted(sample: object, workspace: str, url: str) -> Any:
    text = json.dumps(sample).replace(samples.URL, url)
    text = text.replace(f'"{samples.WORKSPACE}"', f'"{workspace}"')
    # Workspaces that share an issuer need different audiences.
    return json.loads(text.replace('"arrestor"', f'"gateway-of-{workspace}"'))


def key_of(workspace: str) -> str:
    return f"test-only-key-for-workspace-{workspace}"


def hold_refund(fleet: Fleet, workspace: str, session: str | None = None) -> str:
    return approval_id(fleet.agent(key_of(workspace), session).tool("refund", note=f"held-in-{workspace}"))


def fill_workspace(fleet: Fleet, name: str, url: str) -> Workspace:
    keys = [{"name": "triage", "secret": key_of(name)}]
    server = {"id": "crm", "url": f"{url}/mcp"}
    own = {"settings": SETTINGS, "keys": keys, "mcp-servers": [server]}
    fleet.apply(adapted(samples.WHOLE_WORKSPACE, name, url) | own)

    session = f"session-of-{name}"
    expect(fleet.agent(key_of(name), SHARED_SESSION).tool(), "ok")
    expect(fleet.agent(key_of(name), session).tool(note=f"captured-in-{name}"), "ok")
    query = f"workspace_id={name}&session_id={session}&outcome=success"
    [call] = wait_until("the call to be listed", lambda: fleet.owner.items("calls", query))
    return Workspace(name, session, call["id"], hold_refund(fleet, name, session))


def read_operations(fleet: Fleet) -> list[Operation]:
    operations = []
    for path, methods in http.get(f"{fleet.flightdeck.url}/openapi.json").json()["paths"].items():
        for method, description in methods.items():
            parameters = [parameter.get("name") for parameter in description.get("parameters", [])]
            route = path.removeprefix("/v1/admin/")
            operations.append(
                Operation(method.upper(), route, description["x-roles"], "workspace_id" in parameters)
            )
    assert len(operations) > 90
    return operations


@pytest.fixture(scope="module")
def company(postgres: Postgres) -> Iterator[Company]:
    with new_fleet(postgres) as fleet:
        fleet.configure({"oidc.roles": GROUP_ROLES})
        sign_on = SignOn.start(fleet, Vendor())
        fleet.add_gateway().start()
        url = fleet.add_upstream().url
        workspaces = {name: fill_workspace(fleet, name, url) for name in ["managed", *OTHER_THAN_MANAGED]}
        yield Company(fleet, sign_on, url, workspaces, read_operations(fleet))


@pytest.fixture(scope="module")
def pat(company: Company) -> Person:
    return company.sign_on.sign_in(PAT)


def workspaces_of(someone: Admin) -> list[str]:
    return sorted(workspace["id"] for workspace in someone.items("workspaces"))


def may_configure(someone: Admin, workspace: str) -> bool:
    status = someone.attempt("PATCH", f"workspaces/{workspace}/settings", {}).status_code
    assert status in (200, 403)
    return status == 200


class TestNoRoleLeaks:
    @pytest.mark.parametrize("name", OTHER_THAN_MANAGED)
    def test_every_route_refuses_what_the_role_there_may_not_do(
        self, company: Company, pat: Person, name: str
    ) -> None:
        target = company.workspaces[name]
        for operation in company.operations:
            is_about_target = operation.is_about_a_workspace or operation.path.startswith("config/")
            if operation.allows_pat(target) or (not is_about_target and "admin" in operation.roles):
                continue
            query = f"workspace_id={name}" if operation.takes_workspace_id else ""
            answer = company.attempt(pat, operation, target, query)
            assert answer.status_code == 403, f"{operation}: {answer.text}"
        assert company.changes_by_pat(name) == []

    @pytest.mark.parametrize("name", OTHER_THAN_MANAGED)
    @pytest.mark.parametrize("query", ["", "workspace_id=managed", "tenant_id=managed"])
    def test_no_route_lends_the_admins_role_to_another_workspace(
        self, company: Company, pat: Person, name: str, query: str
    ) -> None:
        target = company.workspaces[name]
        for operation in company.operations:
            names_target = operation.is_about_a_workspace and "{" in operation.path
            if operation.allows_pat(target) or not (names_target or operation.path == "config/import"):
                continue
            # A session's id belongs to no workspace, so the query alone says which is meant.
            if query and operation.path.startswith("sessions/"):
                continue
            answer = company.attempt(pat, operation, target, query)
            assert answer.status_code in (400, 403, 404), f"{operation}: {answer.text}"
        assert company.changes_by_pat(name) == []

    def test_a_weaker_roles_workspace_is_not_reached_through_the_admins_path(
        self, company: Company, pat: Person
    ) -> None:
        for path in ("workspaces/managed?workspace_id=viewed", "workspaces/managed"):
            pat.attempt("PATCH", path, {"id": "viewed", "settings": {"pii.action": "block"}})
        assert "pii.action" not in company.fleet.owner.get("workspaces/viewed/settings")

    @pytest.mark.parametrize("name", PATS_ROLES)
    def test_every_reading_answers_as_it_does_to_that_one_role(
        self, company: Company, pat: Person, name: str
    ) -> None:
        target = company.workspaces[name]
        token = add_token(company.fleet.owner, f"reads-{name}", PATS_ROLES[name], name)
        single_role = company.fleet.flightdeck.admin(token)
        for operation in company.operations:
            if operation.method != "GET":
                continue
            query = f"workspace_id={name}" if operation.takes_workspace_id else ""
            answer = company.attempt(pat, operation, target, query)
            expected = company.attempt(single_role, operation, target, query)
            assert answer.status_code == expected.status_code, f"{operation}: {answer.text}"
            assert (target.captured_text in answer.text) == (target.captured_text in expected.text), operation

    def test_no_reading_shows_what_the_role_there_may_not_see(self, company: Company, pat: Person) -> None:
        readings = [operation for operation in company.operations if operation.method == "GET"]
        targets = [company.workspaces[name] for name in OTHER_THAN_MANAGED]
        seen = ""
        for operation, target, query in product(readings, targets, ["", "workspace_id=managed"]):
            if "{" in operation.path or target.id == "closed":
                answer = company.attempt(pat, operation, target, query)
                seen += answer.text if answer.is_success else ""
        assert "captured-in-reviewed" in seen
        assert "held-in-viewed" in seen
        assert "captured-in-viewed" not in seen
        assert "in-closed" not in seen
        assert company.workspaces["closed"].call not in seen

    def test_an_import_needs_the_right_in_each_of_its_workspaces(self, company: Company, pat: Person) -> None:
        def fleet_file(*names: str) -> object:
            settings = {"budget.session-calls": 77}
            return {"workspaces": [{"id": name, "settings": settings} for name in names]}

        for other in [*OTHER_THAN_MANAGED, "brand-new"]:
            for names in (["managed", other], [other, "managed"]):
                assert pat.attempt("POST", "config/import", fleet_file(*names)).status_code == 403, names
        assert "session-calls" not in company.fleet.owner.send("GET", "config/export").text

        pat.post("config/import", fleet_file("managed"))
        assert company.fleet.owner.get("workspaces/managed/settings")["budget.session-calls"] == 77

    def test_a_check_compares_secrets_only_where_they_may_be_changed(self, pat: Person) -> None:
        keys = [{"name": "triage", "secret": "test-only-guess-at-the-secret"}]
        for name, is_compared in (("managed", True), ("viewed", False)):
            report = pat.post("config/check", {"workspaces": [{"id": name, "keys": keys}]})
            assert bool(report["changes"]) == is_compared, report

    def test_a_session_in_every_workspace_is_killed_only_in_the_one_named(
        self, company: Company, pat: Person
    ) -> None:
        assert pat.attempt("POST", f"sessions/{SHARED_SESSION}/kill").status_code == 400
        pat.post(f"sessions/{SHARED_SESSION}/kill?workspace_id=managed&wait=true")
        expect(company.fleet.agent(key_of("managed"), SHARED_SESSION).tool(), "mcp_session_killed")
        expect(company.fleet.agent(key_of("viewed"), SHARED_SESSION).tool(), "ok")


def pages_about(workspace: Workspace) -> list[str]:
    lists = ["", "sessions", "approvals", "approvals/history", "calls", "spend", "audit", "prices", "users"]
    set_up = ["connect", "callers", "connections", "policies", "settings", "workspaces"]
    forms = ["issuer?id=staff", "upstream?plane=mcp&id=crm", "webhook?id=ops", "policy?id=no-deletes"]
    others = ["caller?key_name=triage", "webhook/deliveries?id=ops"]
    return [f"/{page}" for page in lists + set_up + forms + others] + pages_by_id(workspace)


def pages_by_id(workspace: Workspace) -> list[str]:
    return [
        f"/session?session_id={workspace.session}",
        f"/sessions/row?session_id={workspace.session}",
        f"/call?id={workspace.call}",
        f"/approval?id={workspace.approval}",
        f"/approvals/card?id={workspace.approval}",
        f"/approval/arguments?id={workspace.approval}",
    ]


def within(page: str, workspace: str) -> str:
    separator = "&" if "?" in page else "?"
    return f"{page}{separator}workspace_id={workspace}"


def actions_on(page: httpx.Response) -> set[str]:
    return set(re.findall(r'data-action="([^"]+)"', page.text))


class TestConsole:
    @pytest.mark.parametrize("name", PATS_ROLES)
    def test_each_page_offers_what_it_offers_to_that_one_role(
        self, company: Company, pat: Person, name: str
    ) -> None:
        target = company.workspaces[name]
        token = add_token(company.fleet.owner, f"browses-{name}", PATS_ROLES[name], name)
        single_role = Person.with_token(company.fleet.flightdeck, token)
        for page in pages_about(target):
            shown = pat.open(within(page, name))
            expected = single_role.open(within(page, name))
            assert shown.status_code == expected.status_code, page
            assert (target.captured_text in shown.text) == (target.captured_text in expected.text), page
            assert page == "/workspaces" or actions_on(shown) == actions_on(expected), page

    def test_the_list_of_workspaces_has_buttons_only_for_the_managed_one(self, pat: Person) -> None:
        offered = actions_on(pat.open("/workspaces?workspace_id=managed"))
        assert {action.split("/")[1] for action in offered} == {"managed"}

    @pytest.mark.parametrize("name", ["viewed", "closed"])
    def test_a_page_of_another_workspace_does_not_get_the_admins_buttons(
        self, company: Company, pat: Person, name: str
    ) -> None:
        target = company.workspaces[name]
        for page in pages_by_id(target):
            for address in (page, within(page, "managed")):
                shown = pat.open(address)
                assert not shown.is_server_error, address
                assert target.captured_text not in shown.text, address
                assert "held-in-closed" not in shown.text, address
                assert all("workspace_id=managed" in action for action in actions_on(shown)), address

    def test_no_page_opens_in_a_workspace_without_a_role(self, company: Company, pat: Person) -> None:
        for page in pages_about(company.workspaces["closed"]):
            assert pat.open(within(page, "closed")).status_code == 403, page

    def test_the_switcher_lists_the_workspaces_with_what_waits(self, pat: Person) -> None:
        page = pat.open("/approvals?workspace_id=managed").text
        switcher = page.partition('id="switcher"')[2].partition("</details>")[0]
        links = re.findall(r'<a [^>]*data-row="[^>]*>(.*?)</a>', switcher, re.DOTALL)
        entries = [re.sub("<[^>]+>", " ", link).split() for link in links]
        assert [entry[0] for entry in entries] == ["managed", "reviewed", "viewed"]
        assert entries[1][1] == entries[2][1] == "1"


class TestSeveralWorkspaces:
    def test_workspaces_and_approvals_are_listed_together(self, company: Company, pat: Person) -> None:
        assert workspaces_of(pat) == sorted(PATS_ROLES)
        waiting = {approval["id"] for approval in pat.items("approvals", "status=pending")}
        assert waiting == {company.workspaces[name].approval for name in PATS_ROLES}

    def test_the_joint_list_of_approvals_has_pages(self, pat: Person) -> None:
        first = pat.get("approvals?status=pending&limit=2")
        second = pat.get(f"approvals?status=pending&limit=2&cursor={first['nextCursor']}")
        listed = [approval["workspaceId"] for approval in first["items"] + second["items"]]
        assert sorted(listed) == sorted(PATS_ROLES)

    @pytest.mark.parametrize("route", ["sessions", "calls", "usage", "audit/events"])
    def test_another_list_asks_which_workspace(self, pat: Person, route: str) -> None:
        answer = pat.attempt("GET", route)
        assert answer.status_code == 400
        assert re.findall("managed|reviewed|viewed|closed", answer.text) == sorted(PATS_ROLES)

    def test_one_group_gives_a_role_in_two_workspaces(self, company: Company) -> None:
        reviewer = company.sign_on.sign_in(Account("ray@example.com", groups=["two-queues"]))
        for name in ("reviewed", "viewed"):
            approval = hold_refund(company.fleet, name)
            decided = reviewer.post(f"approvals/{approval}/resolve?action=approve")
            assert (decided["status"], decided["decidedBy"]) == ("approved", "user:ray@example.com")

    def test_two_roles_in_one_workspace_add_up(self, company: Company) -> None:
        both = company.sign_on.sign_in(Account("dev@example.com", groups=["two-queues", "on-call"]))
        both.post(f"approvals/{hold_refund(company.fleet, 'reviewed')}/resolve?action=deny")
        both.post("sessions/runaway/kill?workspace_id=reviewed")
        assert both.attempt("POST", "sessions/runaway/kill?workspace_id=viewed").status_code == 403
        assert not may_configure(both, "reviewed")

    def test_a_workspace_role_does_not_narrow_a_platform_role(self, company: Company) -> None:
        both = company.sign_on.sign_in(Account("lou@example.com", groups=["outsiders", "policies"]))
        assert may_configure(both, "viewed")
        assert may_configure(both, "closed")
        assert both.attempt("GET", "sessions").status_code == 200
        assert both.attempt("GET", "users").status_code == 403

    def test_a_role_ends_with_its_workspace_and_does_not_pass_to_the_next(self, company: Company) -> None:
        owner = company.fleet.owner
        account = Account("tim@example.com", groups=["project"])
        assert workspaces_of(company.sign_on.sign_in(account)) == ["viewed"]

        owner.post("workspaces", {"id": "temporary"})
        member = company.sign_on.sign_in(account)
        user = add_user(owner, "tess@example.com", "admin", "temporary")
        owner.send("PUT", f"users/{user['id']}/roles/viewed", {"role": "viewer"})
        by_token = company.fleet.flightdeck.admin(user["token"])
        assert workspaces_of(member) == workspaces_of(by_token) == ["temporary", "viewed"]

        owner.send("DELETE", "workspaces/temporary")
        owner.post("workspaces", {"id": "temporary"})
        assert workspaces_of(by_token) == ["viewed"]
        assert member.attempt("GET", "workspaces/temporary").status_code in (401, 403)


class TestAUsersRoles:
    def test_a_change_holds_at_once_for_the_token_and_the_browser(self, company: Company) -> None:
        owner = company.fleet.owner
        user = add_user(owner, "una@example.com", "viewer", "viewed")
        route = f"users/{user['id']}/roles/managed"
        ways_in = [
            company.fleet.flightdeck.admin(user["token"]),
            company.sign_on.sign_in(Account("una@example.com")),
        ]

        owner.send("PUT", route, {"role": "admin"})
        [listed] = [item for item in owner.items("users") if item["id"] == user["id"]]
        roles = {grant["workspaceId"]: grant["role"] for grant in listed["roles"]}
        assert roles == {"managed": "admin", "viewed": "viewer"}
        assert "una@example.com" in last_event(owner, "USER_UPDATED")["summary"]
        assert all(may_configure(una, "managed") and not may_configure(una, "viewed") for una in ways_in)

        owner.send("PUT", route, {"role": "viewer"})
        assert not any(may_configure(una, "managed") for una in ways_in)

        owner.send("DELETE", f"users/{user['id']}/roles/viewed")
        assert [workspaces_of(una) for una in ways_in] == [["managed"], ["managed"]]
        assert owner.attempt("DELETE", route).status_code == 409

    def test_mistakes_are_refused(self, company: Company) -> None:
        owner = company.fleet.owner
        user = add_user(owner, "val@example.com", "viewer", "viewed")
        roles = f"users/{user['id']}/roles"
        assert owner.attempt("PUT", f"{roles}/managed", {"role": "owner"}).status_code == 400
        assert owner.attempt("PUT", f"{roles}/managed", {"role": "boss"}).status_code == 400
        assert owner.attempt("PUT", f"{roles}/nowhere", {"role": "admin"}).status_code == 404
        assert owner.attempt("DELETE", f"{roles}/managed").status_code == 404
        assert workspaces_of(company.fleet.flightdeck.admin(user["token"])) == ["viewed"]

    def test_only_an_owner_gives_a_role(self, company: Company, pat: Person) -> None:
        user = add_user(company.fleet.owner, "wes@example.com", "viewer", "viewed")
        policy_admin = company.sign_on.sign_in(Account("lou@example.com", groups=["policies"]))
        for someone in (pat, policy_admin):
            answer = someone.attempt("PUT", f"users/{user['id']}/roles/managed", {"role": "admin"})
            assert answer.status_code == 403
