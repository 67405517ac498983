"""Rules with `approvers` and `quorum`: who may release a call, and how many of them it takes."""

import json
import re
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from subprocess import CompletedProcess

import httpx
import pytest
from compatibility.admin import Admin
from compatibility.agent import Agent, approval_id, code, expect
from compatibility.postgres import Postgres
from deploy.machine import ARRESTOR, REPO, TOOLS, attempt, http, run
from harness.background import in_background

from .finance import Finance, HeldRefund, Rule, refund, result_of_vote, rule, user, vote
from .fleet import new_fleet, wait_until
from .people import Person
from .vendors import Account, Claims, Vendor

TWO_OF_THREE = rule("alice", "bob", "carol", quorum=2)
ERIN = Account("erin@example.com", groups=["finance"], identity="erin")


@pytest.fixture(scope="module")
def shared_finance(postgres: Postgres) -> Iterator[Finance]:
    with new_fleet(postgres) as fleet:
        yield Finance(fleet)


@pytest.fixture
def finance(shared_finance: Finance) -> Finance:
    shared_finance.upstream.requests.clear()
    return shared_finance


def assert_still_waits(finance: Finance, held: HeldRefund) -> None:
    assert approval_id(held.retry()) == held.id
    assert finance.refunds_sent() == 0


def assert_runs_once(finance: Finance, held: HeldRefund) -> None:
    expect(held.retry(), "ok")
    assert approval_id(held.retry()) != held.id
    assert finance.refunds_sent() == 1


def pending_in_session(finance: Finance, agent: Agent) -> str:
    query = f"status=pending&search={agent.session}"
    [approval] = wait_until("the call to be held", lambda: finance.owner.items("approvals", query))
    return str(approval["id"])


def race(approval: str, *ballots: tuple[Admin, str]) -> list[str | int]:
    start = threading.Barrier(len(ballots))

    def cast(voter: Admin, action: str) -> str | int:
        start.wait()
        return result_of_vote(voter, approval, action)

    votes = [in_background(cast, voter, action) for voter, action in ballots]
    return [each.result() for each in votes]


def command(finance: Finance, token: str, *words: object) -> CompletedProcess[str]:
    return attempt(ARRESTOR, *words, env={"ARRESTOR_URL": finance.owner.url, "ARRESTOR_TOKEN": token})


class TestTwoPeople:
    def test_a_refund_runs_once_after_the_second_and_never_for_one_person_twice(
        self, finance: Finance
    ) -> None:
        finance.enforce(TWO_OF_THREE, settings={"approval.max-hold-seconds": 25})
        agent = finance.agent()
        call = in_background(refund, agent)
        approval = pending_in_session(finance, agent)

        laptop = finance.signed_on("alice")
        first = vote(laptop, approval, reason="Invoice checked").json()
        assert first["status"] == "pending"
        [requirement] = first["requirements"]
        assert (requirement["quorum"], requirement["missing"]) == (2, 1)
        assert requirement["waitingFor"] == [user("bob"), user("carol")]

        alice_again = [
            laptop,
            finance.signed_on("alice").at(finance.second_replica),
            finance.sign_on.sign_in(Account("ALICE@Example.com")),
            finance.by_token("alice"),
            Person.with_token(finance.second_replica, finance.tokens["alice"]),
        ]
        assert [result_of_vote(alice, approval) for alice in alice_again] == [409] * 5
        assert not call.done()
        assert finance.refunds_sent() == 0

        assert finance.results(approval, "bob", "carol") == ["approved", 409]
        expect(call.result(), "ok")
        assert finance.upstream.tool_calls("refund")[0]["arguments"] == {"amount": 50_000}
        assert finance.refunds_sent() == 1

        votes = finance.approval(approval)["votes"]
        assert [(each["by"], each["channel"], each["reason"]) for each in votes] == [
            (user("alice"), "console", "Invoice checked"),
            (user("bob"), "api", None),
        ]
        voted = finance.events(approval, "MCP_APPROVAL_VOTED")
        assert [(event["actor"], event["data"]["missing"]) for event in voted] == [
            (user("alice"), 1),
            (user("bob"), 0),
        ]
        [granted] = finance.events(approval, "MCP_APPROVAL_GRANTED")
        assert granted["data"]["voters"] == [user("alice"), user("bob")]

    @pytest.mark.parametrize(
        "changed",
        [
            replace(ERIN, email="erin.married@example.com"),
            replace(ERIN, is_verified=False),
            replace(ERIN, is_verified=False, email="renamed@example.com"),
            replace(ERIN, identity="another account with her address"),
        ],
        ids=["new address", "unverified", "unverified and renamed", "second account"],
    )
    def test_a_person_whose_name_changes_is_still_one_person(
        self, finance: Finance, changed: Account
    ) -> None:
        finance.enforce(rule("group:finance", quorum=2))
        for accounts in ([ERIN, changed], [changed, ERIN]):
            held = finance.hold()
            results = [result_of_vote(finance.sign_on.sign_in(account), held.id) for account in accounts]
            assert results == ["pending", 409]

    def test_a_user_whom_the_provider_does_not_vouch_for_is_still_one_person(self, finance: Finance) -> None:
        finance.enforce(rule("alice", "group:finance", quorum=2))
        unverified = finance.sign_on.sign_in(Account("alice@example.com", ["finance"], is_verified=False))
        for voters in ([finance.by_token("alice"), unverified], [unverified, finance.by_token("alice")]):
            held = finance.hold()
            assert [result_of_vote(voter, held.id) for voter in voters] == ["pending", 409]

    def test_one_persons_racing_votes_count_once(self, finance: Finance) -> None:
        finance.enforce(TWO_OF_THREE)
        browser = finance.signed_on("alice")
        ways = [browser, browser.at(finance.second_replica)]
        tokens = [replica.admin(finance.tokens["alice"]) for replica in finance.fleet.flightdecks]
        for _ in range(5):
            held = finance.hold()
            results = race(held.id, *((alice, "approve") for alice in [*ways, *tokens, *tokens]))
            assert sorted(map(str, results)) == ["409"] * 5 + ["pending"]
            assert finance.voters(held.id) == [user("alice")]
            assert_still_waits(finance, held)

    def test_three_racing_people_grant_once(self, finance: Finance) -> None:
        finance.enforce(TWO_OF_THREE)
        voters = [
            finance.by_token("alice"),
            finance.second_replica.admin(finance.tokens["bob"]),
            finance.second_replica.admin(finance.tokens["carol"]),
        ]
        for _ in range(5):
            finance.upstream.requests.clear()
            held = finance.hold()
            results = race(held.id, *((voter, "approve") for voter in voters))
            assert sorted(map(str, results)) == ["409", "approved", "pending"]
            assert len(finance.events(held.id, "MCP_APPROVAL_GRANTED")) == 1
            assert_runs_once(finance, held)

    def test_a_denial_that_races_the_last_vote_has_one_winner(self, finance: Finance) -> None:
        finance.enforce(TWO_OF_THREE)
        carol = finance.second_replica.admin(finance.tokens["carol"])
        for _ in range(5):
            held = finance.hold()
            assert finance.results(held.id, "alice") == ["pending"]
            results = race(held.id, (finance.by_token("bob"), "approve"), (carol, "deny"))
            ending = (results, code(held.retry()))
            assert ending in [(["approved", 409], "ok"), ([409, "denied"], "mcp_approval_denied")]


class TestWhoMayVote:
    def test_nobody_else_approves_or_denies(self, finance: Finance) -> None:
        finance.enforce(rule("alice", "victor"))
        held = finance.hold()
        outsiders = [
            finance.owner,
            finance.by_token("dave"),
            finance.by_token("carol"),
            finance.by_token("release-bot"),
            # He is named, but his role may not decide.
            finance.by_token("victor"),
            finance.signed_on("erin", "finance"),
            finance.sign_on.sign_in(Account("alice@example.com", ["finance"], is_verified=False)),
        ]
        for action in ("approve", "deny"):
            assert [result_of_vote(outsider, held.id, action) for outsider in outsiders] == [403] * 7
        assert_still_waits(finance, held)
        assert finance.results(held.id, "alice") == ["approved"]
        assert_runs_once(finance, held)

    def test_a_rule_names_a_user_in_any_case_and_a_token(self, finance: Finance) -> None:
        finance.enforce(rule("user:Alice@EXAMPLE.com", "token:release-bot", quorum=2))
        held = finance.hold()
        assert finance.results(held.id, "release-bot", "release-bot", "alice") == ["pending", 409, "approved"]

    def test_a_group_is_those_who_signed_on_as_its_members(self, finance: Finance) -> None:
        finance.enforce(rule("group:finance", "group:interns", quorum=2))
        held = finance.hold()
        assert result_of_vote(finance.signed_on("lena", "legal"), held.id) == 403
        assert result_of_vote(finance.signed_on("ian", "interns"), held.id) == 403
        # A user's groups are known only from a sign-on.
        assert finance.results(held.id, "dave") == [403]
        assert result_of_vote(finance.signed_on("dave", "finance", "interns"), held.id) == "pending"
        assert result_of_vote(finance.signed_on("erin", "finance"), held.id) == "approved"
        assert_runs_once(finance, held)

    def test_a_quorum_alone_takes_any_people_and_no_tokens(self, finance: Finance) -> None:
        finance.enforce(rule(quorum=2))
        held = finance.hold()
        owners_browser = Person.with_token(finance.fleet.flightdeck, finance.owner.token)
        for no_person in (finance.owner, owners_browser, finance.by_token("release-bot")):
            assert result_of_vote(no_person, held.id) == 403
        assert finance.results(held.id, "dave") == ["pending"]
        assert result_of_vote(finance.signed_on("lena", "legal"), held.id) == "approved"

    def test_an_ordinary_approval_is_as_it_was(self, finance: Finance) -> None:
        finance.enforce(rule())
        held = finance.hold()
        decided = vote(finance.owner, held.id).json()
        assert (decided["status"], decided["votes"], decided["requirements"]) == ("approved", [], [])
        assert finance.events(held.id, "MCP_APPROVAL_VOTED") == []


class TestOwnCalls:
    @pytest.mark.parametrize(
        ("key_name", "caller"), [("Alice@example.com", "alice"), ("release-bot", "release-bot")]
    )
    def test_nobody_approves_the_call_of_a_key_with_their_name(
        self, finance: Finance, key_name: str, caller: str
    ) -> None:
        finance.enforce(rule("alice", "bob", "token:release-bot"))
        held = finance.hold(finance.agent(key_name))
        assert finance.results(held.id, caller, "bob") == [403, "approved"]

    @pytest.mark.parametrize("claim", ["sub", "email", "preferred_username", "upn"])
    def test_nobody_approves_the_call_of_a_token_with_their_address(
        self, finance: Finance, claim: str
    ) -> None:
        finance.enforce(rule("alice", "bob"))
        held = finance.hold(finance.agent_with_token({claim: "Alice@example.com"}))
        assert result_of_vote(finance.signed_on("alice"), held.id) == 403
        assert finance.approval(held.id)["requirements"][0]["waitingFor"] == [user("bob")]
        assert finance.results(held.id, "alice", "bob") == [403, "approved"]

    @pytest.mark.parametrize(
        "claims",
        [{"sub": Vendor().subject(ERIN)}, {"uid": Vendor().subject(ERIN)}, {"oid": "object-7"}],
        ids=["sub", "Okta's uid", "Entra's oid"],
    )
    def test_nobody_approves_the_call_of_a_token_with_their_id(
        self, finance: Finance, claims: Claims
    ) -> None:
        finance.enforce(rule("group:finance"))
        held = finance.hold(finance.agent_with_token(claims))
        erin = finance.sign_on.sign_in(replace(ERIN, id_token={"oid": "object-7"}))
        assert result_of_vote(erin, held.id) == 403
        assert result_of_vote(finance.signed_on("fred", "finance"), held.id) == "approved"

    def test_a_users_token_is_known_by_the_id_of_an_earlier_sign_on(self, finance: Finance) -> None:
        finance.enforce(rule("alice", "bob"))
        finance.signed_on("alice")
        held = finance.hold(finance.agent_with_token({"sub": Vendor().subject(Account("alice@example.com"))}))
        assert finance.results(held.id, "alice", "bob") == [403, "approved"]

    def test_an_approver_may_deny_their_own_call(self, finance: Finance) -> None:
        finance.enforce(rule("alice", "bob"))
        held = finance.hold(finance.agent("Alice@example.com"))
        assert result_of_vote(finance.by_token("alice"), held.id, "deny") == "denied"


class TestEndings:
    @pytest.mark.parametrize("denier", ["bob", "alice"], ids=["another", "the first voter"])
    def test_one_denial_ends_it(self, finance: Finance, denier: str) -> None:
        finance.enforce(TWO_OF_THREE)
        held = finance.hold()
        assert finance.results(held.id, "alice") == ["pending"]
        assert vote(finance.by_token(denier), held.id, "deny", "Wrong customer").json()["status"] == "denied"
        assert finance.results(held.id, "carol") == [409]
        assert "Wrong customer" in expect(held.retry(), "mcp_approval_denied").text

        again = finance.hold(held.agent)
        assert finance.voters(again.id) == []
        assert finance.refunds_sent() == 0

    def test_a_kill_after_one_vote_voids_it(self, finance: Finance) -> None:
        finance.enforce(TWO_OF_THREE)
        held = finance.hold()
        assert finance.results(held.id, "alice") == ["pending"]
        finance.owner.post(f"sessions/{held.agent.session}/kill?wait=true")
        assert finance.results(held.id, "bob") == [409]
        assert finance.approval(held.id)["status"] == "voided"
        assert finance.voters(held.id) == [user("alice")]

        finance.owner.post(f"sessions/{held.agent.session}/revive?wait=true")
        assert finance.results(finance.hold(held.agent).id, "bob") == ["pending"]
        assert finance.refunds_sent() == 0

    def test_a_timeout_releases_only_an_ordinary_call(self, finance: Finance) -> None:
        settings = {
            "approval.default-action": "approve",
            "approval.timeout-seconds": 1,
            "approval.max-hold-seconds": 25,
        }
        finance.enforce(rule("alice"), rule(id="notes", tools=["note"]), settings=settings)
        ordinary = in_background(finance.agent().tool, "note")
        expect(refund(finance.agent()), "mcp_approval_timeout")
        expect(ordinary.result(), "ok")
        assert finance.refunds_sent() == 0


def follow_link(person: Person, url: str) -> httpx.Response:
    return http.post(url, headers=person.cookie, data={"csrf_token": person.csrf_token})


class TestLinks:
    def test_a_link_needs_a_sign_in_and_is_one_vote(self, finance: Finance) -> None:
        finance.enforce(TWO_OF_THREE)
        held = finance.hold()
        links = finance.announcement(held.id)
        for url in (links["approveUrl"], links["denyUrl"]):
            for answer in (http.get(url), http.post(url)):
                assert answer.status_code == 401
                assert "50000" not in answer.text
            assert follow_link(finance.signed_on("dave"), url).status_code == 403

        alice = finance.signed_on("alice")
        assert follow_link(alice, links["approveUrl"]).status_code == 200
        assert follow_link(alice, links["approveUrl"]).status_code == 409
        assert finance.results(held.id, "alice") == [409]
        assert_still_waits(finance, held)

        assert follow_link(finance.signed_on("bob"), links["approveUrl"]).status_code == 200
        votes = finance.approval(held.id)["votes"]
        assert [(each["by"], each["channel"]) for each in votes] == [
            (user("alice"), "link"),
            (user("bob"), "link"),
        ]
        assert_runs_once(finance, held)


class TestSeveralRules:
    @pytest.mark.parametrize(
        ("rules", "settings"),
        [([rule(id="any-refund")], {}), ([], {"approval.required-tools": "refund"})],
        ids=["an earlier rule", "a setting"],
    )
    def test_an_ordinary_hold_does_not_hide_a_stricter_rule(
        self, finance: Finance, rules: list[Rule], settings: dict[str, object]
    ) -> None:
        finance.enforce(*rules, TWO_OF_THREE, settings=settings)
        assert finance.results(finance.hold().id, "dave", "alice", "bob") == [403, "pending", "approved"]

    def test_an_allow_hides_a_later_rule_unless_an_earlier_one_holds_the_call(self, finance: Finance) -> None:
        allow: Rule = {"id": "allowed", "tools": ["refund"], "action": "allow"}
        finance.enforce(allow, TWO_OF_THREE)
        expect(refund(finance.agent()), "ok")

        finance.enforce(allow, TWO_OF_THREE, settings={"approval.required-tools": "refund"})
        assert finance.results(finance.hold().id, "dave") == ["approved"]

        finance.enforce(rule(id="any-refund"), allow, TWO_OF_THREE)
        assert finance.results(finance.hold().id, "dave") == [403]

    def test_each_of_two_teams_must_agree(self, finance: Finance) -> None:
        finance.enforce(rule("alice", "bob"), rule("group:legal", id="legal"))
        held = finance.hold()
        assert finance.results(held.id, "alice") == ["pending"]
        requirements = finance.approval(held.id)["requirements"]
        assert sorted((each["missing"], each["waitingFor"]) for each in requirements) == [
            (0, []),
            (1, ["group:legal"]),
        ]
        assert finance.results(held.id, "bob") != ["approved"]
        assert_still_waits(finance, held)
        assert result_of_vote(finance.signed_on("lena", "legal"), held.id) == "approved"
        assert_runs_once(finance, held)

    def test_a_vote_counts_for_each_rule_that_names_the_voter(self, finance: Finance) -> None:
        finance.enforce(rule("group:finance"), rule("group:legal", id="legal"))
        assert result_of_vote(finance.signed_on("erin", "finance", "legal"), finance.hold().id) == "approved"

    def test_a_token_that_one_rule_names_is_no_person_for_another(self, finance: Finance) -> None:
        finance.enforce(rule("token:release-bot"), rule(id="two-people", quorum=2))
        results = finance.results(finance.hold().id, "release-bot", "alice", "bob")
        assert results == ["pending", "pending", "approved"]

    def test_a_rule_that_another_implies_is_dropped(self, finance: Finance) -> None:
        finance.enforce(rule("alice", "bob", "carol", "dave", id="wide"), TWO_OF_THREE)
        [requirement] = finance.approval(finance.hold().id)["requirements"]
        assert (requirement["approvers"], requirement["quorum"]) == (TWO_OF_THREE["approvers"], 2)

    def test_a_later_rule_that_is_observed_or_does_not_match_adds_nothing(self, finance: Finance) -> None:
        observed = rule("bob", id="observed", mode="observe")
        finance.enforce(rule("alice"), observed, rule("carol", id="huge", when="args.amount > 99000"))
        assert finance.results(finance.hold().id, "alice") == ["approved"]

    def test_a_later_rule_that_cannot_be_judged_applies(self, finance: Finance) -> None:
        finance.enforce(rule(), rule("carol", id="foreign", when="args.currency != 'USD'"))
        assert finance.results(finance.hold().id, "dave", "carol") == [403, "approved"]


class TestRulesThatChange:
    @pytest.mark.parametrize("earlier", [rule(), rule("alice", "bob")], ids=["ordinary", "one of two"])
    def test_a_grant_under_a_weaker_rule_releases_nothing(self, finance: Finance, earlier: Rule) -> None:
        finance.enforce(earlier)
        held = finance.hold()
        assert finance.results(held.id, "alice") == ["approved"]
        finance.enforce(TWO_OF_THREE)

        again = finance.hold(held.agent)
        assert finance.refunds_sent() == 0
        assert finance.results(again.id, "alice", "bob") == ["pending", "approved"]
        assert_runs_once(finance, again)

    def test_a_waiting_call_is_not_sent_under_its_old_rule(self, finance: Finance) -> None:
        settings = {"approval.max-hold-seconds": 25}
        finance.enforce(rule("alice"), settings=settings)
        agent = finance.agent()
        call = in_background(refund, agent)
        approval = pending_in_session(finance, agent)

        finance.enforce(TWO_OF_THREE)
        vote(finance.by_token("alice"), approval)
        assert code(call.result()) != "ok"
        assert finance.refunds_sent() == 0
        again = finance.hold(agent)
        assert finance.results(again.id, "alice", "bob") == ["pending", "approved"]
        assert_runs_once(finance, again)


def ask_model_for_refund(agent: Agent) -> bool:
    """Returns whether the answer has the local call."""
    message = expect(agent.chat("refunding-model"), "ok").json()["choices"][0]["message"]
    return bool(message.get("tool_calls"))


class TestOtherPlanes:
    @pytest.mark.parametrize(("plane", "path"), [("llm", "/openai/"), ("a2a", "/agents/pricing")])
    def test_a_model_call_or_a_hop_needs_both(self, finance: Finance, plane: str, path: str) -> None:
        finance.enforce(TWO_OF_THREE | {"planes": [plane], "tools": ["*"]})
        agent = finance.agent()
        send = agent.chat if plane == "llm" else agent.hop
        approval = approval_id(send())
        assert finance.results(approval, "alice", "alice", "dave") == ["pending", 409, 403]
        assert approval_id(send()) == approval
        assert finance.results(approval, "bob") == ["approved"]
        expect(send(), "ok")
        assert len([request for request in finance.upstream.received(path) if request.body]) == 1
        assert len(finance.events(approval, f"{plane.upper()}_APPROVAL_VOTED")) == 2

    def test_a_local_calls_two_votes_cover_its_mcp_call(self, finance: Finance) -> None:
        finance.enforce(TWO_OF_THREE)
        agent = finance.agent()
        assert not ask_model_for_refund(agent)
        approval = pending_in_session(finance, agent)
        assert finance.results(approval, "alice") == ["pending"]
        assert not ask_model_for_refund(agent)
        assert finance.results(approval, "bob") == ["approved"]
        assert ask_model_for_refund(agent)
        assert_runs_once(finance, HeldRefund(agent, approval))
        assert len(finance.events(approval, "LOCAL_APPROVAL_VOTED")) == 2

    @pytest.mark.parametrize("weaker", [rule(), rule("alice", "bob")], ids=["ordinary", "one of two"])
    def test_a_weaker_approval_of_a_local_call_does_not(self, finance: Finance, weaker: Rule) -> None:
        finance.enforce(weaker | {"id": "local", "planes": ["local"]}, TWO_OF_THREE | {"planes": ["mcp"]})
        agent = finance.agent()
        assert not ask_model_for_refund(agent)
        assert finance.results(pending_in_session(finance, agent), "alice") == ["approved"]
        assert ask_model_for_refund(agent)

        held = finance.hold(agent)
        assert finance.results(held.id, "alice", "bob") == ["pending", "approved"]
        assert_runs_once(finance, held)


class TestWritingRules:
    @pytest.mark.parametrize(
        ("mistake", "word"),
        [
            (rule("alice", action="deny"), "require-approval"),
            (rule(quorum=2, action="allow"), "require-approval"),
            (rule(quorum=0), "quorum"),
            (rule(quorum=11), "10"),
            (rule("alice", "bob", quorum=3), "quorum"),
            (rule("alice", "user:ALICE@example.com", quorum=2), "quorum"),
            (rule(approvers=["alice@example.com"]), "user:"),
            (rule("role:reviewer"), "group:"),
            (rule("user:"), "user:"),
            (rule(approvers=[]), "approvers"),
        ],
        ids=lambda value: value if isinstance(value, str) else "",
    )
    def test_a_mistake_is_refused_with_its_cause(self, finance: Finance, mistake: Rule, word: str) -> None:
        answer = finance.owner.attempt("PUT", "workspaces/acme/policies", [mistake])
        assert answer.status_code == 400
        assert word in answer.json()["error"]["message"]
        assert "unknown field" not in answer.text

    def test_an_export_has_them_and_a_check_sees_them_change(self, finance: Finance, tmp_path: Path) -> None:
        finance.enforce(TWO_OF_THREE)
        [exported] = finance.owner.get("config/export")["workspaces"]
        [policy] = exported["policies"]
        assert (policy["approvers"], policy["quorum"]) == (TWO_OF_THREE["approvers"], 2)
        file = tmp_path / "fleet.json"
        file.write_text(json.dumps({"workspaces": [exported]}))
        assert command(finance, finance.owner.token, "apply", "--check", "-f", file).returncode == 0

        for weaker in (TWO_OF_THREE | {"quorum": 1}, rule("alice", "bob", "carol", "dave", quorum=2)):
            finance.enforce(weaker)
            assert command(finance, finance.owner.token, "apply", "--check", "-f", file).returncode == 3


def test_the_command_says_whether_a_vote_was_the_last(finance: Finance) -> None:
    finance.enforce(TWO_OF_THREE)
    held = finance.hold()

    def approve(name: str) -> CompletedProcess[str]:
        return command(finance, finance.tokens[name], "approvals", "approve", held.id)

    first = approve("alice")
    assert first.returncode == 0
    assert user("bob") in first.stdout
    assert not re.search(r"\bapproved\b", first.stdout, re.IGNORECASE)
    assert user("alice") in command(finance, finance.tokens["dave"], "approvals", "show", held.id).stdout
    assert [approve(name).returncode for name in ("alice", "dave")] == [1, 1]
    assert re.search(r"\bapproved\b", approve("bob").stdout, re.IGNORECASE)


@pytest.mark.parametrize("size", ["desktop", "phone"])
def test_people_vote_in_a_browser(finance: Finance, size: str, tmp_path: Path) -> None:
    finance.enforce(settings={"approval.max-hold-seconds": 45})
    # The script expects Bob to have only the sign-in that it makes.
    finance.owner.attempt("DELETE", f"sign-ins?name={user('bob')}")
    setup = {
        "chromium": str(TOOLS / "chromium/bin/chromium"),
        "isPhone": size == "phone",
        "screenshots": str(tmp_path),
        "flightdeck": finance.owner.url,
        "gateway": finance.fleet.gateway.url,
        "key": finance.agent().key,
        "token": finance.owner.token,
        "userTokens": finance.tokens,
    }
    run(TOOLS / "node/bin/node", REPO / "tests/interop/node/vote.mjs", stdin=json.dumps(setup))
    assert finance.refunds_sent() == 1


# It comes last, because the gateway takes a while to notice that Flightdeck is back.
def test_an_outage_releases_only_an_ordinary_call(finance: Finance) -> None:
    settings = {"approval.default-action": "approve"}
    finance.enforce(rule("alice"), rule(id="notes", tools=["note"]), settings=settings)
    for replica in finance.fleet.flightdecks:
        replica.stop()
    try:
        expect(finance.agent().tool("note"), "ok")
        expect(refund(finance.agent()), "mcp_approval_unavailable")
        assert finance.refunds_sent() == 0
    finally:
        for replica in finance.fleet.flightdecks:
            replica.start()


def test_the_history_names_and_finds_every_voter(finance: Finance) -> None:
    finance.enforce(TWO_OF_THREE)
    held = finance.hold()
    assert finance.results(held.id, "alice", "bob") == ["pending", "approved"]

    found = finance.owner.items("approvals", "search=user:alice")
    assert held.id in [approval["id"] for approval in found]
    page = finance.signed_on("erin", "finance").open(f"/approval?id={held.id}").text
    assert f"Approved by {user('alice')} and {user('bob')}" in page


def test_saving_a_rule_names_the_approvers_who_cannot_vote(finance: Finance) -> None:
    named = rule("alice", "victor", "not-a-user", "token:release-bot", "token:missing", "group:finance")
    report = finance.owner.post("config/import", {"workspaces": [{"id": "acme", "policies": [named]}]})
    unable = re.findall(r"names `(.+?)`, who has no role", "\n".join(report["notes"]))
    assert sorted(unable) == ["token:missing", user("victor")]


def test_a_changed_quorum_voids_the_approvals_under_it_and_no_others(finance: Finance) -> None:
    finance.enforce(TWO_OF_THREE)
    held = finance.hold()
    finance.enforce(TWO_OF_THREE | {"message": "Check the invoice"})
    assert finance.results(held.id, "alice") == ["pending"]

    changed = {"id": "acme", "policies": [rule("alice", "bob", "dave", quorum=2)]}
    report = finance.owner.post("config/import", {"workspaces": [changed]})
    assert any("needed 2 of" in note for note in report["notes"])
    assert finance.approval(held.id)["voidedBy"] == "rule_changed"
    assert finance.results(held.id, "bob") == [409]
    assert approval_id(held.retry()) != held.id
    assert finance.refunds_sent() == 0
