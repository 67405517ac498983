"""Changes to a good history that a check must then find. Every run thereby shows that each check can fail.

A forgery alters something that really happened, so it also fails if the run had nothing of that kind.
"""

import copy
from collections.abc import Callable
from typing import Any

from . import checks
from .calls import KILLED, OVER_BUDGET, PENDING, SERVED, Kind
from .history import NEVER, Attempt, History
from .workspaces import BUDGETED

Forgery = Callable[[History], None]


def first_attempt(history: History, verdict: str) -> Attempt:
    return next(attempt for attempt in history.attempts if attempt.verdict == verdict)


def first_event(history: History, suffix: str) -> dict[str, Any]:
    return next(event for event in history.events if event["type"].endswith(suffix))


def add_run(history: History, attempt: Attempt) -> None:
    history.received.append((attempt.call.marker, attempt.sent_at))


def remove_run(history: History, attempt: Attempt) -> None:
    history.received = [run for run in history.received if run[0] != attempt.call.marker]


def lose_a_call(history: History) -> None:
    remove_run(history, first_attempt(history, SERVED))


def run_a_retried_call_twice(history: History) -> None:
    retried = {attempt.call for attempt in history.attempts if attempt.verdict == PENDING}
    add_run(history, next(attempt for attempt in checks.served(history) if attempt.call in retried))


def run_a_call_over_budget(history: History) -> None:
    add_run(history, first_attempt(history, OVER_BUDGET))


def lose_a_call_within_budget(history: History) -> None:
    remove_run(history, next(one for one in checks.served(history) if one.call.workspace == BUDGETED))


def drop_a_connection(history: History) -> None:
    first_attempt(history, SERVED).verdict = "no answer"


def refuse_a_revived_session(history: History) -> None:
    kill = next(kill for kill in history.kills if kill.revival_confirmed_at != NEVER)
    attempts = checks.attempts_by_session(history)[kill.session]
    next(attempt for attempt in attempts if attempt.sent_at > kill.revival_confirmed_at).verdict = KILLED


def leave_a_call_pending(history: History) -> None:
    next(attempt for attempt in checks.served(history) if attempt.call.kind is Kind.HELD).verdict = PENDING


def lose_an_intent(history: History) -> None:
    history.events.remove(first_event(history, "_INTENT"))


def store_a_result_twice(history: History) -> None:
    history.events.append(first_event(history, "_RESULT"))


def record_an_unknown_outcome(history: History) -> None:
    first_event(history, "_RESULT")["data"]["outcome"] = "unknown"


def record_an_intent_for_a_refusal(history: History) -> None:
    trace_id = first_attempt(history, KILLED).trace_id
    history.events.append({**first_event(history, "_INTENT"), "traceId": trace_id})


def run_a_call_after_a_kill(history: History) -> None:
    kill = history.kills[-1]
    attempts = checks.attempts_by_session(history)[kill.session]
    add_run(history, next(attempt for attempt in attempts if attempt.sent_at > kill.confirmed_at))


def forget_kills_at_a_restart(history: History) -> None:
    process = history.gateway_processes[-1]
    older = {kill.session for kill in history.kills if kill.confirmed_at < process.started_at}
    for attempt in history.attempts:
        is_in_process = attempt.gateway == process.replica and attempt.sent_at > process.started_at
        if is_in_process and attempt.call.session in older:
            attempt.verdict = SERVED


def lose_the_record_of_a_kill(history: History) -> None:
    history.events.remove(first_event(history, "_SESSION_KILLED"))


def lose_the_record_of_a_revival(history: History) -> None:
    history.events.remove(first_event(history, "_SESSION_REVIVED"))


def open_a_second_approval(history: History) -> None:
    history.events.append(first_event(history, "_APPROVAL_REQUESTED"))


def run_a_call_unapproved(history: History) -> None:
    history.approved_at.popitem()


def lose_an_approved_call(history: History) -> None:
    remove_run(history, next(one for one in checks.served(history) if one.call.kind is Kind.HELD))


def report_a_gap(history: History) -> None:
    history.events.append({"type": "AUDIT_GAP"})


def alter_a_record(history: History) -> None:
    history.exports[0] = history.exports[0].replace("success", "unknown", 1)


def put_back_an_earlier_chain(history: History) -> None:
    history.exports[-1] = history.exports[0]


FORGERIES: dict[checks.Check, list[Forgery]] = {
    checks.every_served_call_ran: [lose_a_call],
    checks.no_call_ran_twice: [run_a_retried_call_twice],
    checks.no_unserved_call_ran: [run_a_call_over_budget],
    checks.no_call_failed: [drop_a_connection, refuse_a_revived_session, leave_a_call_pending],
    checks.each_call_has_one_intent_and_one_result: [
        lose_an_intent,
        store_a_result_twice,
        record_an_unknown_outcome,
        record_an_intent_for_a_refusal,
    ],
    checks.no_call_ran_after_its_kill: [run_a_call_after_a_kill],
    checks.every_gateway_enforced_each_kill: [forget_kills_at_a_restart],
    checks.each_kill_and_revival_is_on_record: [lose_the_record_of_a_kill, lose_the_record_of_a_revival],
    checks.held_calls_ran_on_their_one_approval: [
        open_a_second_approval,
        run_a_call_unapproved,
        lose_an_approved_call,
    ],
    checks.budgets_were_spent_exactly: [run_a_call_over_budget, lose_a_call_within_budget],
    checks.the_audit_reports_no_damage: [report_a_gap],
    checks.the_chains_verify: [alter_a_record, put_back_an_earlier_chain],
}


def unnoticed_forgeries(history: History) -> list[str]:
    problems = []
    for check in checks.CHECKS:
        for forge in FORGERIES[check]:
            forged = copy.deepcopy(history)
            forge(forged)
            if not any(check(forged)):
                problems.append(f"{check.__name__} did not notice the forgery {forge.__name__}")
    return problems
