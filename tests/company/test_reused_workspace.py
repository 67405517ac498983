"""A workspace that takes a deleted one's id starts empty, and its roles see nothing of the predecessor."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

import pytest
from compatibility.admin import Admin
from compatibility.agent import approval_id, expect
from compatibility.postgres import Postgres
from deploy.machine import ARRESTOR, http, run

from .fleet import Fleet, new_fleet, tool_in_background, wait_until
from .obedient_upstream import ObedientUpstream, add_obedient_upstream
from .tenants import (
    BUSY_SESSION,
    KILLED_SESSION,
    MARK,
    RULE_FOR_LISTED_TOOL,
    SHARED_KEY,
    Past,
    Tenant,
    make_history,
)
from .tour import RULES, SETTINGS, Tour

# Each is below what the predecessor has used, and leaves room for one more model call.
BUDGETS = {
    "budget.daily-usd": 1.4,
    "budget.monthly-usd": 1.4,
    "budget.key-daily-usd": 1.4,
    "budget.session-usd": 1.4,
    "budget.session-calls": 5,
}


@dataclass(frozen=True)
class Succession:
    past: Past
    predecessor: Tenant
    successor: Tenant

    def places_that_show_the_past(self) -> list[str]:
        tour = Tour(self.successor.admin, self.successor.workspace, self.past.names)
        marks = re.compile("|".join([rf"{MARK}[\w-]*", *self.past.ids]))
        places = []
        for sight in tour.sights():
            if found := marks.search(sight.revealed()):
                places.append(f"{sight} shows {found[0]}")
        return places


@pytest.fixture(scope="module")
def fleet(postgres: Postgres) -> Iterator[Fleet]:
    with new_fleet(postgres) as fleet:
        # A gateway reports the tools that it has seen listed when it polls.
        fleet.configure({"gateway.revocations.poll-interval": "200ms"})
        fleet.add_flightdeck().start()
        fleet.add_gateway().start()
        yield fleet


@pytest.fixture(scope="module")
def upstream(fleet: Fleet) -> ObedientUpstream:
    return add_obedient_upstream(fleet)


def hand_over(fleet: Fleet, upstream: ObedientUpstream, workspace: str) -> Succession:
    predecessor = Tenant(fleet, upstream, workspace, {})
    past = make_history(predecessor, upstream)
    predecessor.delete()
    return Succession(past, predecessor, Tenant(fleet, upstream, workspace, BUDGETS))


@pytest.fixture(scope="module")
def unused(fleet: Fleet, upstream: ObedientUpstream) -> Succession:
    """The successor has made no call."""
    return hand_over(fleet, upstream, "unused")


def rebuild(tenant: Tenant) -> None:
    assert tenant.fleet.owner.post(f"workspaces/{tenant.workspace}/rebuild")["finished"]


def verified_export(fleet: Fleet, admin: Admin, query: str = "") -> str:
    export = admin.send("GET", f"audit/export?{query}").text
    file = fleet.directory / "export.jsonl"
    file.write_text(export)
    run(ARRESTOR, "audit", "verify", file, env={"ARRESTOR_VERIFY_KEY": fleet.secrets["ARRESTOR_VERIFY_KEY"]})
    return export


def event_types(fleet: Fleet, workspace: str) -> list[str]:
    return [event["type"] for event in fleet.owner.items("audit/events", f"workspace_id={workspace}")]


def arguments_of(fleet: Fleet, approval: str) -> object:
    return fleet.owner.get(f"approvals/{approval}")["arguments"]


def wait_until_deleted(fleet: Fleet, approval: str) -> None:
    path = f"approvals/{approval}"
    wait_until("the approval to expire", lambda: fleet.owner.attempt("GET", path).status_code == 404)


def test_the_tour_finds_a_workspaces_own_past(fleet: Fleet, upstream: ObedientUpstream) -> None:
    """Without this, the other tests would also pass if the tour were blind."""
    tenant = Tenant(fleet, upstream, "kept", {})
    past = make_history(tenant, upstream)
    sights = Tour(tenant.admin, "kept", past.names).sights()

    revealing = {sight.path.removeprefix("/v1/admin/") for sight in sights if MARK in sight.revealed()}
    routes = [
        "sessions/{id}/export",
        "calls/{id}",
        "approvals/{id}",
        "usage",
        "audit/export",
        "prices/missing",
    ]
    pages = ["/session", "/call", "/approval/arguments", "/spend", "/audit", "/caller"]
    trials = ["replay", "policy-trial", "/settings/trial", "/policy/trial"]
    assert {*routes, *pages, *trials} - revealing == set()


def test_no_route_or_page_shows_the_past(unused: Succession) -> None:
    assert unused.places_that_show_the_past() == []


def test_its_numbers_are_those_of_a_workspace_without_a_past(
    fleet: Fleet, upstream: ObedientUpstream, unused: Succession
) -> None:
    def numbers(tenant: Tenant) -> object:
        admin, own = tenant.admin, f"workspaces/{tenant.workspace}"
        paths = ["sessions", "calls", "approvals", "usage", "problems", f"{own}/budgets"]
        found: dict[str, object] = {path.removeprefix(own): admin.get(path) for path in paths}
        minutes = admin.get("activity")["items"]
        found["activity"] = [count for minute in minutes for count in minute.values() if type(count) is int]
        found["pause"] = admin.get(f"{own}/keys/{SHARED_KEY}")["pause"]
        found["replay"] = admin.post("replay", {"settings": SETTINGS})
        rules = [*RULES, RULE_FOR_LISTED_TOOL]
        found["trials"] = [admin.post(f"{own}/policy-trial", rule) for rule in rules]
        return json.loads(json.dumps(found).replace(f'"{tenant.workspace}"', '"its id"'))

    expected = numbers(Tenant(fleet, upstream, "fresh", BUDGETS))
    assert "Nothing named" in str(expected)
    assert numbers(unused.successor) == expected
    rebuild(unused.successor)
    assert numbers(unused.successor) == expected


def test_old_ids_are_unknown_and_old_credentials_are_void(unused: Succession) -> None:
    admin, names = unused.successor.admin, unused.past.names
    for collection in ["sessions", "calls", "approvals"]:
        for name in names[collection]:
            assert admin.attempt("GET", f"{collection}/{name}").status_code == 404, collection
    for approval in names["approvals"]:
        assert admin.attempt("POST", f"approvals/{approval}/resolve?action=approve").status_code == 404

    assert unused.predecessor.admin.attempt("GET", "sessions").status_code == 401
    assert unused.predecessor.agent.tool().status_code == 401


def test_old_links_do_not_come_back_with_a_webhook_of_the_same_id(
    fleet: Fleet, upstream: ObedientUpstream
) -> None:
    predecessor = Tenant(fleet, upstream, "linked", {})
    approval_id(predecessor.agent.tool("refund", text=MARK))

    def links() -> list[str]:
        notices = [request.json()["data"] for request in upstream.received(f"/hooks/{predecessor.agent.key}")]
        return [notice["approveUrl"] for notice in notices if "approveUrl" in notice]

    [link] = wait_until("the link", links)
    assert MARK in http.get(link).text
    predecessor.delete()
    Tenant(fleet, upstream, "linked", {})

    assert http.get(link).status_code == 404


def test_the_owner_keeps_the_whole_record(fleet: Fleet, unused: Succession) -> None:
    for query in ["", "workspace_id=unused"]:
        export = verified_export(fleet, fleet.owner, query)
        assert f"{MARK}-tool" in export
        assert "A2A_HOP_RESULT" in export
    records = [json.loads(line) for line in export.splitlines()]
    types = [json.loads(record["event"])["type"] for record in records if "event" in record]
    lifetimes = [kind for kind in types if kind in ("WORKSPACE_CREATED", "WORKSPACE_DELETED")]
    assert lifetimes == ["WORKSPACE_CREATED", "WORKSPACE_DELETED", "WORKSPACE_CREATED"]
    for approval in unused.past.names["approvals"]:
        assert fleet.owner.get(f"approvals/{approval}")["arguments"]


def test_the_successor_has_a_history_of_its_own_under_the_same_names(
    fleet: Fleet, upstream: ObedientUpstream
) -> None:
    succession = hand_over(fleet, upstream, "used")
    successor = succession.successor
    admin, busy = successor.admin, successor.agent.in_session(BUSY_SESSION)

    # No old kill, pause, loop history, spend or grant applies.
    expect(successor.agent.in_session(KILLED_SESSION).tool(text="my-own-argument"), "ok")
    expect(busy.tool("poll"), "ok")
    assert successor.spend_a_dollar(BUSY_SESSION) == "ok"
    approval = approval_id(busy.tool("refund", amount=40))
    admin.post(f"approvals/{approval}/resolve?action=approve")
    expect(busy.tool("refund", amount=40), "ok")
    successor.await_shipping()

    def check_history() -> None:
        assert succession.places_that_show_the_past() == []
        session = admin.get(f"sessions/{BUSY_SESSION}")
        # The request that was told to wait counts as a call too.
        assert (session["callCount"], session["costUsd"]) == (4, 1)
        session = admin.get(f"sessions/{KILLED_SESSION}")
        assert (session["callCount"], session["active"]) == (1, True)
        assert "my-own-argument" in admin.send("GET", f"sessions/{KILLED_SESSION}/export").text
        assert [row["costUsd"] for row in admin.items("usage")] == [1]
        assert [row["id"] for row in admin.items("approvals")] == [approval]
        assert approval in verified_export(fleet, admin)

    check_history()
    rebuild(successor)
    check_history()
    assert successor.spend_a_dollar("another") == "budget_exceeded"
    admin.post(f"sessions/{KILLED_SESSION}/kill?wait=true")
    expect(successor.agent.in_session(KILLED_SESSION).tool(), "mcp_session_killed")


def test_a_checkpoint_that_the_successor_holds_verifies_its_export(fleet: Fleet, unused: Succession) -> None:
    admin = unused.successor.admin
    held = fleet.directory / "held.json"
    held.write_text(admin.send("GET", "audit/checkpoint").text)
    export = fleet.directory / "later.jsonl"
    export.write_text(admin.send("GET", "audit/export").text)

    key = fleet.secrets["ARRESTOR_VERIFY_KEY"]
    report = run(ARRESTOR, "audit", "verify", export, "--checkpoint", held, "--verify-key", key)
    assert "held checkpoints: " in report


def test_the_successor_can_neither_expire_nor_erase_the_past(
    fleet: Fleet, upstream: ObedientUpstream
) -> None:
    predecessor = Tenant(fleet, upstream, "spared", {})
    old_approval = predecessor.denied_approval()
    predecessor.delete()
    successor = Tenant(fleet, upstream, "spared", {})

    assert successor.admin.send("DELETE", "workspaces/spared/content").json()["approvals"] == 0
    own_approval = successor.denied_approval()
    brief = {"id": "spared", "settings": {"retention.audit": "1s", "retention.content": "1s"}}
    imported = successor.admin.send("POST", "config/import", {"workspaces": [brief]})
    assert "`retention.audit` will cut nothing" in imported.text
    wait_until("its own arguments to expire", lambda: arguments_of(fleet, own_approval) is None)
    # Only a later sweep can act on this, which shows that the first has ended.
    successor.admin.configure("spared", {"retention.calls": "1s"})
    wait_until_deleted(fleet, own_approval)

    assert arguments_of(fleet, old_approval) == {"amount": 40}
    types = event_types(fleet, "spared")
    assert types.count("WORKSPACE_CREATED") == 2
    assert "AUDIT_CUT" not in types


def test_the_past_expires_by_its_own_retention(fleet: Fleet, upstream: ObedientUpstream) -> None:
    predecessor = Tenant(fleet, upstream, "expiring", {})
    predecessor.admin.send("DELETE", "workspaces/expiring/webhooks/ops")
    old_approval = predecessor.denied_approval()
    predecessor.await_shipping()
    predecessor.admin.configure("expiring", {"retention.audit": "2s", "retention.calls": "2s"})
    predecessor.delete()
    # A workspace with a short period of any kind is swept every second.
    fleet.apply({"id": "expiring", "settings": {"retention.content": "1s"}})

    wait_until_deleted(fleet, old_approval)
    wait_until("the old records to expire", lambda: "WORKSPACE_DELETED" not in event_types(fleet, "expiring"))
    assert event_types(fleet, "expiring").count("WORKSPACE_CREATED") == 1


def test_deleting_the_successor_does_not_expire_the_past(fleet: Fleet, upstream: ObedientUpstream) -> None:
    predecessor = Tenant(fleet, upstream, "twice", {})
    old_approval = predecessor.denied_approval()
    predecessor.delete()
    Tenant(fleet, upstream, "twice", {"retention.audit": "1s", "retention.calls": "1s"}).delete()

    # A later approval that expires elsewhere shows that the old one's time has come, and a sweep has run.
    witness = Tenant(fleet, upstream, "witness", {"retention.calls": "2s"})
    wait_until_deleted(fleet, witness.denied_approval())

    assert arguments_of(fleet, old_approval) == {"amount": 40}
    assert event_types(fleet, "twice").count("WORKSPACE_CREATED") == 2


def test_the_owner_can_erase_the_past(fleet: Fleet, upstream: ObedientUpstream) -> None:
    predecessor = Tenant(fleet, upstream, "erased", {})
    old_approval = predecessor.denied_approval()
    predecessor.delete()
    fleet.apply({"id": "erased"})

    assert fleet.owner.send("DELETE", "workspaces/erased/content").json()["approvals"] == 1

    assert arguments_of(fleet, old_approval) is None


def test_a_call_that_outlasts_its_workspace_stays_the_predecessors(
    fleet: Fleet, upstream: ObedientUpstream
) -> None:
    predecessor = Tenant(fleet, upstream, "overtaken", {})
    past = make_history(predecessor, upstream)
    predecessor.admin.post(f"workspaces/overtaken/keys/{SHARED_KEY}/resume")
    agent = predecessor.agent.in_session(f"{MARK}-session")
    slow_call = tool_in_background(agent, f"{MARK}-slow", text=f"{MARK}-argument")
    wait_until("the call to run", lambda: upstream.tool_calls(f"{MARK}-slow"))
    predecessor.delete()
    successor = Tenant(fleet, upstream, "overtaken", {})

    upstream.may_finish.set()
    expect(slow_call.result(), "ok")
    successor.await_shipping()
    places = Succession(past, predecessor, successor).places_that_show_the_past()
    # A known limit: the signed export cannot skip a record, so it has the late event.
    assert [place for place in places if not place.startswith("GET /v1/admin/audit/export")] == []

    pending = "workspaces/overtaken/webhooks/ops/deliveries", "status=pending"
    wait_until("the webhook's deliveries", lambda: not successor.admin.items(*pending))
    notices = upstream.received(f"/hooks/{successor.agent.key}")
    assert notices
    assert [notice for notice in notices if MARK.encode() in notice.body] == []
    assert f"{MARK}-slow" in verified_export(fleet, fleet.owner)
    assert f"{MARK}-argument" not in verified_export(fleet, successor.admin)


def test_calls_that_a_gateway_ships_late_stay_the_predecessors(
    fleet: Fleet, upstream: ObedientUpstream
) -> None:
    predecessor = Tenant(fleet, upstream, "late", {})
    fleet.flightdeck.stop()
    expect(predecessor.agent.in_session(f"{MARK}-late").tool(text=f"{MARK}-argument"), "ok")
    fleet.gateway.stop()
    fleet.flightdeck.start()
    fleet.owner.send("DELETE", "workspaces/late?wait=false")
    fleet.owner.post("workspaces?wait=false", {"id": "late"})
    fleet.gateway.start()

    successor = Tenant(fleet, upstream, "late", {})
    successor.await_shipping()
    assert f"{MARK}-late" in verified_export(fleet, fleet.owner)
    for path in ["sessions", "calls", "audit/events", f"sessions/{MARK}-late/export"]:
        answer = successor.admin.attempt("GET", path)
        assert answer.status_code == 404 or MARK not in answer.text, path
