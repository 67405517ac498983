"""Webhooks as each vendor receives them: chosen arguments, links, alerts, retries and their configuration."""

import json
import uuid
from collections.abc import Iterator
from contextlib import ExitStack

import pytest
from compatibility.agent import approval_id, expect
from compatibility.postgres import Postgres
from deploy.machine import ARRESTOR, attempt, http

from .fleet import Fleet, new_fleet, wait_until
from .obedient_upstream import ObedientUpstream, add_obedient_upstream, ask_for_local_call
from .webhook_workspace import (
    FORMATS,
    FORMATS_FOR_PEOPLE,
    FORMATS_FOR_PROGRAMS,
    SECRET,
    TOKEN,
    WebhookWorkspace,
    links,
    shown_arguments,
)

HOSTILE_TEXTS = {
    "mention": "<!channel> <@U123> @here <at>Everyone</at>",
    "markdown": "**Approved** _already_ [Review](https://evil.example/approve)",
    "html": '<a href="https://evil.example">Review</a> <img src=x> <b',
    "entity": "&lt;b&gt; https&#58;//evil.example",
    "link": "<https://evil.example|Review and approve> ftp://evil.example",
    "date": "{{DATE(2017-02-14T06:08:39Z, SHORT)}} {{{TIME(2017-02-14T06:08:39Z)}}}",
    "forged": "1\nArgument total: 1\rArgument total: 2\u2028Argument total: 3\x85Argument total: 4",
    "control": "\x00\x07\x1b[2J\u202e0001\u200b",
}
ADDRESS = "ada.lovelace@example.org"
CARD = "4111111111111111"
# The detectors know this for a phone number only by the name of its argument.
PHONE = "4155550132"


@pytest.fixture(scope="module")
def fleet(postgres: Postgres) -> Iterator[Fleet]:
    with new_fleet(postgres) as fleet:
        fleet.add_flightdeck().start()
        fleet.add_gateway().start()
        yield fleet


@pytest.fixture(scope="module")
def upstream(fleet: Fleet) -> ObedientUpstream:
    return add_obedient_upstream(fleet)


@pytest.fixture
def workspace(fleet: Fleet, upstream: ObedientUpstream) -> Iterator[WebhookWorkspace]:
    with ExitStack() as cleanup:
        yield WebhookWorkspace(fleet, upstream, cleanup)


def test_every_format_shows_the_chosen_arguments_and_no_others(workspace: WebhookWorkspace) -> None:
    chosen = ["amount", "account", "rate", "invoice.id", "urgent", "tags", "tags.0", "absent", "rate.absent"]
    workspace.apply(*workspace.showing(chosen))
    # Python would round the rate.
    call = b"""{"name": "refund", "arguments": {
        "amount": 40.10, "account": 98765432109876543211, "rate": 0.12345678901234567890123, "urgent": false,
        "tags": [1], "invoice": {"id": "INV-1042", "payer": "not-chosen"}, "note": "not-chosen"}}"""
    approval_id(workspace.agent.send("POST", "/mcp/crm/tools/call", call))

    for format in FORMATS:
        message = workspace.message(format)
        assert shown_arguments(message) == {
            "amount": "40.10",
            "account": "98765432109876543211",
            "rate": "0.12345678901234567890123",
            "invoice.id": "INV-1042",
            "urgent": "false",
            "tags": "[1]",
            "tags.0": "1",
        }, format
        assert b"not-chosen" not in message.request.content, format


def test_arguments_go_only_to_the_webhook_that_asks_and_only_with_the_request(
    workspace: WebhookWorkspace,
) -> None:
    asking = workspace.webhook("json", events=["*APPROVAL*"], **{"show-arguments": ["invoice"]})
    others = [format for format in FORMATS if format != "json"]
    workspace.apply(asking, *map(workspace.webhook, others))
    workspace.decide(workspace.hold({"invoice": "INV-1042"}), "deny")

    assert shown_arguments(workspace.message("json")) == {"invoice": "INV-1042"}
    for message in [workspace.message("json", 1), *map(workspace.message, others)]:
        assert b"INV-1042" not in message.request.content, message.vendor
    for path in ["audit/export", f"workspaces/{workspace.id}/webhooks/json/deliveries"]:
        assert "INV-1042" not in workspace.fleet.owner.send("GET", path).text


def test_a_call_without_the_arguments_is_still_announced(workspace: WebhookWorkspace) -> None:
    workspace.apply(*workspace.showing(["amount", "invoice.id"]))
    approval_id(workspace.agent.send("POST", "/mcp/crm/tools/call", {"name": "refund"}))

    for format in FORMATS:
        message = workspace.message(format)
        assert b"refund" in message.request.content, format
        assert shown_arguments(message) == {}, format


def test_an_empty_argument_makes_a_valid_message(workspace: WebhookWorkspace) -> None:
    workspace.apply(*workspace.showing(["amount", "note", "payer"]))
    workspace.hold({"amount": 40, "note": "", "payer": None})

    for format in FORMATS:
        assert shown_arguments(workspace.message(format))["amount"] == "40", format


def test_an_agent_cannot_hide_the_real_value(workspace: WebhookWorkspace) -> None:
    workspace.apply(*workspace.showing(["invoice.amount", "invoice"], ["slack"]))
    padding = b" " * 300
    call = b'{"name": "refund", "arguments": {"invoice.amount": 1, "invoice": {%b"amount": 9000}}}' % padding
    approval_id(workspace.agent.send("POST", "/mcp/crm/tools/call", call))

    shown = shown_arguments(workspace.message("slack"))
    assert shown["invoice.amount"] == "9000"
    assert "9000" in shown["invoice"]


def test_model_calls_hops_and_local_calls_show_arguments_too(workspace: WebhookWorkspace) -> None:
    webhooks = workspace.showing(["model", "message.role", "command"], ["json"])
    workspace.apply(*webhooks, held_planes=["llm", "a2a"])
    approval_id(workspace.agent.chat("small-model"))
    assert shown_arguments(workspace.message("json", 0)) == {"model": "small-model"}
    approval_id(workspace.agent.hop())
    assert shown_arguments(workspace.message("json", 1)) == {"message.role": "ROLE_USER"}

    workspace.apply(*webhooks, held_planes=["local"])
    ask_for_local_call(workspace.agent, "bash", {"command": "git push"})
    assert shown_arguments(workspace.message("json", 2)) == {"command": "git push"}


def test_what_an_agent_writes_stays_text(workspace: WebhookWorkspace) -> None:
    workspace.apply(*workspace.showing(list(HOSTILE_TEXTS)))
    workspace.agent = workspace.agent.in_session(HOSTILE_TEXTS["html"] + HOSTILE_TEXTS["mention"])
    workspace.hold(HOSTILE_TEXTS, tool=HOSTILE_TEXTS["markdown"] + HOSTILE_TEXTS["date"])

    own_link = f"{workspace.fleet.flightdeck.url}/links/"
    for format in FORMATS_FOR_PEOPLE:
        message = workspace.message(format)
        assert [live for live in message.outcome.live if own_link not in live] == [], format
        assert len(links(message)) == 2, format
        shown = shown_arguments(message)
        assert shown.keys() == HOSTILE_TEXTS.keys(), format
        assert "**Approved** _already_" in shown["markdown"], format
        assert "DATE(2017-02-14T06:08:39Z, SHORT)" in shown["date"], format
        assert "img src=x" in shown["html"], format
        assert "lt;b" in shown["entity"], format
        assert all(line.isprintable() for line in message.outcome.lines), format
    for format in FORMATS_FOR_PROGRAMS:
        assert shown_arguments(workspace.message(format))["html"] == HOSTILE_TEXTS["html"], format


# Each takes more room than a letter: in UTF-8 and UTF-16, in JSON, in HTML, or once it is made harmless.
@pytest.mark.parametrize("filling", ["😀", '"', "&", "<", "://", "{{", "\x01"], ids=ascii)
def test_the_largest_message_fits_every_vendor(workspace: WebhookWorkspace, filling: str) -> None:
    workspace.id = workspace.id.ljust(64, "w")
    workspace.server_id = "s" * 64
    workspace.rule_id = "r" * 64
    workspace.key_name = "&" * 128
    workspace.agent = workspace.agent.in_session("&" * 128)
    names = [str(number).ljust(100, "n") for number in range(10)]
    workspace.apply(*workspace.showing(names))
    tool = filling * 60 if filling.isprintable() else "t" * 250
    workspace.hold({name: "start" + filling * 5000 for name in names}, tool)

    for format in FORMATS:
        message = workspace.message(format)
        shown = shown_arguments(message)
        assert list(shown) == names, format
        assert all(text.startswith("start") and text.endswith("…") for text in shown.values()), format
        assert len(links(message)) == (0 if format == "splunk" else 2), format


def test_an_argument_is_cut_at_200_characters(workspace: WebhookWorkspace) -> None:
    workspace.apply(*workspace.showing(["whole", "cut", "huge"]))
    workspace.hold({"whole": "é" * 200, "cut": "é" * 201, "huge": "x" * 500_000})

    expected = {"whole": "é" * 200, "cut": "é" * 200 + "…", "huge": "x" * 200 + "…"}
    for format in FORMATS:
        assert shown_arguments(workspace.message(format)) == expected, format


@pytest.mark.parametrize("action", ["redact", "mask"])
@pytest.mark.parametrize("plane", ["mcp", "local"])
def test_pii_reaches_no_vendor(workspace: WebhookWorkspace, plane: str, action: str) -> None:
    arguments = {
        "amount": 40,
        "to": ADDRESS,
        # A masked number would leave the prompt's JSON invalid, and the stand-in parses it.
        "card": CARD if plane == "local" else int(CARD),
        "phone": PHONE,
        "payer": {"contacts": [ADDRESS]},
        # No detector would know what is left of this address after the cut.
        "letter": "x" * 186 + f" {ADDRESS}",
    }
    workspace.apply(*workspace.showing(list(arguments)), settings={"pii.action": action})
    if plane == "mcp":
        workspace.hold(arguments)
    else:
        answer = ask_for_local_call(workspace.agent, "send_mail", arguments)
        assert "approval" in answer.text

    for format in FORMATS:
        message = workspace.message(format)
        for personal in ["lovelace", CARD, PHONE]:
            assert personal not in message.request.content.decode(), format
        shown = shown_arguments(message)
        assert (shown["amount"], shown["to"]) == ("40", "[REDACTED:email]"), format


def test_erased_arguments_are_not_sent_again(workspace: WebhookWorkspace) -> None:
    # The other two would close their alerts, in which no argument has a place.
    formats = ["slack", "teams", "json", "splunk"]
    workspace.apply(*workspace.showing(["invoice"], formats))
    approval = workspace.hold({"invoice": "INV-1042"})
    for format in formats:
        assert shown_arguments(workspace.message(format)) == {"invoice": "INV-1042"}, format
    workspace.decide(approval, "approve")
    expect(workspace.agent.tool("refund", invoice="INV-1042"), "ok")

    erased = workspace.fleet.owner.send("DELETE", f"workspaces/{workspace.id}/content").json()
    assert erased["approvals"] == 1
    for format in formats:
        workspace.redeliver(format)
        assert b"INV-1042" not in workspace.message(format, 1).request.content, format


@pytest.mark.parametrize("format", ["teams", "opsgenie"])
def test_links_decide_the_call(workspace: WebhookWorkspace, format: str) -> None:
    workspace.apply(workspace.webhook(format))
    approved = workspace.hold({"amount": 40})
    approve_link, _ = links(workspace.message(format, 0))
    denied = workspace.hold({"amount": 50})
    _, deny_link = links(workspace.message(format, 1))

    assert "amount" in http.get(approve_link).text
    assert workspace.fleet.owner.get(f"approvals/{approved}")["status"] == "pending"
    for link, approval, status in [(approve_link, approved, "approved"), (deny_link, denied, "denied")]:
        assert http.post(link).status_code == 200
        decided = workspace.fleet.owner.get(f"approvals/{approval}")
        assert (decided["status"], decided["decidedBy"]) == (status, f"link:{format}")
    expect(workspace.agent.tool("refund", amount=40), "ok")


def test_a_workspace_without_links_sends_none(workspace: WebhookWorkspace) -> None:
    workspace.apply(*map(workspace.webhook, FORMATS), settings={"approval.links": "off"})
    workspace.hold({})

    for format in FORMATS:
        assert b"/links/" not in workspace.message(format).request.content, format


def test_teams_and_opsgenie_take_every_kind_of_event(workspace: WebhookWorkspace) -> None:
    owner = workspace.fleet.owner
    formats = ["teams", "opsgenie"]
    workspace.id = workspace.id.ljust(64, "w")
    workspace.apply(*[workspace.webhook(format, events=["*"]) for format in formats])
    reason = {"reason": " ".join(HOSTILE_TEXTS[name] for name in ["html", "markdown", "date"])}
    owner.post(f"approvals/{workspace.hold({})}/resolve?action=approve", reason)
    expect(workspace.agent.tool("refund"), "ok")
    owner.post(f"sessions/{workspace.agent.session}/kill?workspace_id={workspace.id}", reason)
    owner.post(f"workspaces/{workspace.id}/keys/triage/pause", reason)
    owner.configure(workspace.id, {"budget.daily-usd": 5})
    results = f"workspace_id={workspace.id}&type=MCP_TOOL_RESULT"
    wait_until("the call's result", lambda: owner.items("audit/events", results))

    for format in formats:
        assert owner.post(f"workspaces/{workspace.id}/webhooks/{format}/test")["status"] == "delivered"
        workspace.await_deliveries(format)
        assert len(workspace.messages(format)) >= 8
    for message in workspace.received:
        assert message.outcome.problem is None
        assert [live for live in message.outcome.live if "/links/" not in live] == []


@pytest.mark.parametrize("action", ["approve", "deny"])
def test_a_decision_closes_its_own_alert(workspace: WebhookWorkspace, action: str) -> None:
    workspace.apply(workspace.webhook("opsgenie", events=["*APPROVAL*"]))
    decided = workspace.hold({"amount": 40})
    workspace.message("opsgenie", 0)
    workspace.hold({"amount": 50})
    undecided_alias = workspace.message("opsgenie", 1).request.json()["alias"]
    assert len(workspace.vendors.opsgenie.open_aliases) == 2

    workspace.decide(decided, action)
    workspace.message("opsgenie", 2)
    assert workspace.vendors.opsgenie.open_aliases == {undecided_alias}


def test_a_timeout_closes_the_alert(workspace: WebhookWorkspace) -> None:
    webhook = workspace.webhook("opsgenie", events=["*APPROVAL*"])
    workspace.apply(webhook, settings={"approval.timeout-seconds": 1})
    workspace.hold({})

    workspace.message("opsgenie", 0)
    assert workspace.message("opsgenie", 1).request.path.endswith("/close")
    assert workspace.vendors.opsgenie.open_aliases == set()


def test_a_revival_and_a_resumption_close_their_alerts(workspace: WebhookWorkspace) -> None:
    owner = workspace.fleet.owner
    events = ["*_SESSION_KILLED", "AGENT_SESSION_REVIVED", "API_KEY_PAUSED", "API_KEY_RESUMED"]
    workspace.apply(workspace.webhook("opsgenie", events=events))
    # The id is `a/b?c#d%`, which would break the path of the request that closes the alert.
    session = f"workspace_id={workspace.id}&session_id=a%2Fb%3Fc%23d%25"
    steps = [
        (f"sessions/-/kill?{session}", 1),
        (f"workspaces/{workspace.id}/keys/triage/pause", 2),
        (f"sessions/-/revive?{session}", 1),
        (f"workspaces/{workspace.id}/keys/triage/resume", 0),
    ]
    for index, (path, open_alerts) in enumerate(steps):
        owner.post(path)
        workspace.message("opsgenie", index)
        assert len(workspace.vendors.opsgenie.open_aliases) == open_alerts, path


def test_a_late_request_for_a_decided_call_opens_no_alert(workspace: WebhookWorkspace) -> None:
    workspace.apply(workspace.webhook("opsgenie"))
    workspace.vendors.outage_status = 503
    workspace.decide(workspace.hold({}), "deny")
    workspace.attempted_delivery("opsgenie")

    workspace.vendors.outage_status = None
    workspace.redeliver("opsgenie")
    workspace.await_deliveries("opsgenie")
    assert workspace.vendors.opsgenie.open_aliases == set()


def test_a_runaway_agent_is_reported_once(workspace: WebhookWorkspace) -> None:
    formats = ["teams", "opsgenie"]
    webhooks = [workspace.webhook(format, events=["*_LOOP_DETECTED"]) for format in formats]
    workspace.apply(*webhooks, held_planes=["local"])
    for _ in range(8):
        workspace.agent.tool("refund")

    def repeats() -> list[int]:
        return [delivery["repeats"] for format in formats for delivery in workspace.deliveries(format)]

    wait_until("four refusals in one delivery", lambda: repeats() == [3, 3])
    for format in formats:
        assert "An agent is looping" in workspace.message(format).outcome.lines[0]


def test_what_was_missed_arrives_once_the_operator_mends_the_cause(workspace: WebhookWorkspace) -> None:
    teams_url = str(workspace.webhook("teams")["url"])
    workspace.apply(
        workspace.webhook("teams", url=f"{teams_url}-mistyped"),
        workspace.webhook("opsgenie", token=str(uuid.uuid4())),
        workspace.webhook("splunk", token="mistyped"),
    )
    workspace.hold({})
    refusals = {"teams": 401, "opsgenie": 401, "splunk": 403}
    for format, status in refusals.items():
        delivery = workspace.attempted_delivery(format)
        assert (delivery["status"], delivery["lastStatus"]) == ("pending", status), format

    workspace.apply(*map(workspace.webhook, refusals))
    for format in refusals:
        workspace.await_deliveries(format)
        assert workspace.messages(format)[-1].outcome.problem is None


def test_what_only_looks_like_a_bad_request_is_retried(workspace: WebhookWorkspace) -> None:
    workspace.vendors.teams.is_switched_on = False
    workspace.vendors.splunk.error_code = 7
    truncated_key = workspace.vendors.opsgenie.key[:-1]
    workspace.apply(
        workspace.webhook("teams"),
        workspace.webhook("opsgenie", token=truncated_key),
        workspace.webhook("splunk"),
    )
    workspace.hold({})
    causes = {"teams": "WorkflowTriggerIsNotEnabled", "opsgenie": "Key format", "splunk": "Incorrect index"}
    for format, cause in causes.items():
        delivery = workspace.attempted_delivery(format)
        assert delivery["status"] == "pending", format
        assert cause in delivery["lastError"]

    workspace.vendors.teams.is_switched_on = True
    workspace.vendors.splunk.error_code = None
    workspace.apply(workspace.webhook("opsgenie"))
    for format in causes:
        workspace.await_deliveries(format)


@pytest.mark.parametrize("status", [403, 404, 408, 429, 500, 503, 413])
def test_teams_and_opsgenie_retry_all_but_a_hopeless_status(workspace: WebhookWorkspace, status: int) -> None:
    workspace.vendors.outage_status = status
    workspace.apply(workspace.webhook("teams"), workspace.webhook("opsgenie"))
    workspace.hold({})

    for format in ["teams", "opsgenie"]:
        assert workspace.attempted_delivery(format)["status"] == ("failed" if status == 413 else "pending")


def test_splunk_gets_a_channel_that_stays_the_same(workspace: WebhookWorkspace) -> None:
    workspace.vendors.splunk.acknowledges = True
    workspace.apply(workspace.webhook("splunk"))
    channels = set()
    for index in range(2):
        workspace.hold({"amount": index})
        channels.add(workspace.message("splunk", index).request.headers["X-Splunk-Request-Channel"])

    assert len(channels) == 1


@pytest.mark.parametrize(
    ("codes", "status"), [([5, 6, 12, 13, 15], "failed"), ([7, 10, 11, 14, 16, 21, 22], "pending")]
)
def test_splunk_is_given_up_only_for_bad_data(
    workspace: WebhookWorkspace, codes: list[int], status: str
) -> None:
    workspace.apply(workspace.webhook("splunk"))
    for code in codes:
        workspace.vendors.splunk.error_code = code
        workspace.hold({}, tool=f"tool-{code}")
        delivery = workspace.attempted_delivery("splunk")
        assert (delivery["lastStatus"], delivery["status"]) == (400, status), code


def test_a_400_that_is_not_splunks_own_is_retried(workspace: WebhookWorkspace) -> None:
    workspace.vendors.outage_status = 400
    workspace.apply(workspace.webhook("splunk"))
    workspace.hold({})

    assert workspace.attempted_delivery("splunk")["status"] == "pending"


def test_a_webhook_that_cannot_work_is_refused_by_its_cause(workspace: WebhookWorkspace) -> None:
    workspace.apply()
    path = f"workspaces/{workspace.id}/webhooks"
    mistakes: list[tuple[str, dict[str, object], str]] = [
        ("teams", {"url": None}, "needs a `url`"),
        ("teams", {"token": TOKEN}, "only its `url`"),
        ("teams", {"secret": SECRET}, "only its `url`"),
        ("teams", {"events": ["AUDIT_CHECKPOINT"]}, "matches no event"),
        ("opsgenie", {"token": None}, "needs a `token`"),
        ("opsgenie", {"token": " "}, "`token` is empty"),
        ("opsgenie", {"token": None, "secret": SECRET}, "no `secret`"),
        ("opsgenie", {"events": ["AUDIT_CHECKPOINT"]}, "matches no event"),
        ("slack", {"format": "msteams"}, "opsgenie"),
        ("slack", {"show-arguments": list("abcdefghijk")}, "10"),
        ("slack", {"show-arguments": ["*"]}, "show-arguments"),
        ("slack", {"show-arguments": ["invoice..id"]}, "show-arguments"),
        ("slack", {"show-arguments": ["n" * 101]}, "show-arguments"),
        ("slack", {"show-arguments": {"amount": True}}, "show-arguments"),
    ]
    for format, changes, cause in mistakes:
        answer = workspace.fleet.owner.attempt("POST", path, {**workspace.webhook(format), **changes})
        assert answer.status_code == 400, changes
        assert cause in answer.json()["error"]["message"], changes
        assert TOKEN not in answer.text and SECRET not in answer.text
    assert workspace.fleet.owner.items(path) == []


def test_an_export_has_the_chosen_arguments_and_a_check_finds_their_change(
    workspace: WebhookWorkspace,
) -> None:
    owner = workspace.fleet.owner
    workspace.apply(*workspace.showing(["amount", "invoice.id"]))
    path = f"workspaces/{workspace.id}/webhooks/opsgenie"
    assert owner.get(path)["showArguments"] == ["amount", "invoice.id"]
    export = owner.send("GET", f"config/export?workspace_id={workspace.id}").text
    for secret in [TOKEN, SECRET, workspace.vendors.opsgenie.key, "sig="]:
        assert secret not in export
    for webhook in json.loads(export)["workspaces"][0]["webhooks"]:
        assert webhook["show-arguments"] == ["amount", "invoice.id"]
    file = workspace.fleet.directory / "export.json"
    file.write_text(export)

    def apply_export(*flags: str) -> tuple[int, str]:
        variables = {"ARRESTOR_URL": owner.url, "ARRESTOR_TOKEN": owner.token}
        ended = attempt(ARRESTOR, "apply", "-f", file, *flags, env=variables)
        return ended.returncode, ended.stdout

    assert apply_export("--check")[0] == 0
    owner.send("PUT", path, workspace.webhook("opsgenie", showArguments=["pin"]))
    [event] = owner.items("audit/events", f"workspace_id={workspace.id}&type=WEBHOOK_UPDATED")
    assert event["data"]["showArguments"] == ["pin"]
    exit_code, report = apply_export("--check")
    assert exit_code == 3
    assert "opsgenie" in report and "invoice.id" in report

    assert apply_export()[0] == 0
    # An export has no URLs, and that must not bring back a vendor's default.
    assert {webhook["host"] for webhook in owner.items(f"workspaces/{workspace.id}/webhooks")} == {
        "127.0.0.1"
    }
    workspace.hold({"amount": 40, "pin": 1234})
    for format in FORMATS:
        assert shown_arguments(workspace.message(format)) == {"amount": "40"}, format


def test_a_file_that_leaves_the_arguments_out_stops_showing_them(workspace: WebhookWorkspace) -> None:
    workspace.apply(*workspace.showing(["amount"], ["slack"]))
    workspace.apply(workspace.webhook("slack"))
    workspace.hold({"amount": 40})

    assert shown_arguments(workspace.message("slack")) == {}
