"""What must hold after a roll. Each check yields its problems, and forgeries.py shows that it can."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmark.processes import Failure, run

from .calls import KILLED, LOOPING, ONE_ROUTE_PER_PLANE, OVER_BUDGET, PENDING, SERVED, Kind
from .history import NEVER, Attempt, History
from .replicas import PRESENT, RELEASED, Build
from .workspaces import BUDGETED, CALLS_PER_BUDGET

Check = Callable[[History], Iterator[str]]


def served(history: History) -> list[Attempt]:
    return [attempt for attempt in history.attempts if attempt.verdict == SERVED]


def runs_by_marker(history: History) -> Counter[str]:
    return Counter(marker for marker, _ in history.received)


def attempts_by_session(history: History) -> dict[str, list[Attempt]]:
    attempts = defaultdict(list)
    for attempt in history.attempts:
        attempts[attempt.call.session].append(attempt)
    return attempts


def every_served_call_ran(history: History) -> Iterator[str]:
    runs = runs_by_marker(history)
    for attempt in served(history):
        if not runs[attempt.call.marker]:
            yield f"the upstream never received {attempt}"


def no_call_ran_twice(history: History) -> Iterator[str]:
    for marker, count in runs_by_marker(history).items():
        if count > 1:
            yield f"the upstream received {marker} {count} times"


def no_unserved_call_ran(history: History) -> Iterator[str]:
    answered = {attempt.call.marker for attempt in served(history)}
    for marker in runs_by_marker(history).keys() - answered:
        yield f"{marker} ran, but its caller never got the result"


def no_call_failed(history: History) -> Iterator[str]:
    """Every refusal has a cause that the test gave it."""
    last_attempts = {attempt.call.marker: attempt for attempt in history.attempts}

    def is_expected(attempt: Attempt) -> bool:
        call = attempt.call
        if attempt.verdict == KILLED:
            return any(
                kill.asked_at < attempt.answered_at and attempt.sent_at < kill.revival_confirmed_at
                for kill in history.kills
                if kill.session == call.session
            )
        if attempt.verdict == PENDING:
            return call.kind is Kind.HELD and attempt is not last_attempts[call.marker]
        if attempt.verdict == LOOPING:
            return call.kind is Kind.REPEATED
        if attempt.verdict == OVER_BUDGET:
            return call.workspace == BUDGETED
        return attempt.verdict == SERVED

    for attempt in history.attempts:
        if not is_expected(attempt):
            yield str(attempt)


def each_call_has_one_intent_and_one_result(history: History) -> Iterator[str]:
    intents = defaultdict(list)
    results = defaultdict(list)
    for event in history.events:
        if event["type"].endswith("_INTENT"):
            intents[event.get("traceId")].append(event["data"]["callId"])
        elif event["type"].endswith("_RESULT"):
            results[event.get("traceId")].append((event["data"]["callId"], event["data"]["outcome"]))
    for attempt in served(history):
        own_intents = intents.pop(attempt.trace_id, [])
        own_results = results.pop(attempt.trace_id, [])
        if len(own_intents) != 1 or own_results != [(own_intents[0], "success")]:
            yield f"the intents {own_intents} and the results {own_results} are on record for {attempt}"
    for trace_id in intents.keys() | results.keys():
        yield f"the trace {trace_id} has an intent or a result, but was not served"


def no_call_ran_after_its_kill(history: History) -> Iterator[str]:
    """A call sent before the confirmation may have been admitted already, and then runs on."""
    runs = runs_by_marker(history)
    attempts = attempts_by_session(history)
    for kill in history.kills:
        own = [attempt for attempt in attempts[kill.session] if attempt.answered_at > kill.asked_at]
        for attempt in own:
            # A gateway that has refused the session knows of the kill, also after its restart.
            refusals = [
                one.answered_at
                for one in own
                if one.gateway == attempt.gateway and one.verdict == KILLED and one.sent_at > kill.asked_at
            ]
            known_at = min([kill.confirmed_at, *refusals])
            is_covered = known_at < attempt.sent_at and attempt.answered_at < kill.revival_asked_at
            if is_covered and runs[attempt.call.marker]:
                yield f"{attempt} ran despite {kill}"


def every_gateway_enforced_each_kill(history: History) -> Iterator[str]:
    """That is, on each plane, and in every process that ran while the kill stood."""
    attempts = attempts_by_session(history)
    for kill in history.kills:
        for process in history.gateway_processes:
            start = max(kill.asked_at, process.started_at)
            end = min(kill.revival_asked_at, process.stopped_at)
            refused = {
                attempt.call.route
                for attempt in attempts[kill.session]
                if attempt.verdict == KILLED
                and attempt.gateway == process.replica
                and start < attempt.sent_at < end
            }
            if start < end and not refused.issuperset(ONE_ROUTE_PER_PLANE):
                yield f"{process} did not enforce {kill} on every plane"


def each_kill_and_revival_is_on_record(history: History) -> Iterator[str]:
    kills = Counter(kill.session for kill in history.kills)
    revivals = Counter(kill.session for kill in history.kills if kill.revival_asked_at != NEVER)
    for suffix, made in (("_SESSION_KILLED", kills), ("_SESSION_REVIVED", revivals)):
        recorded = sessions_with_event(history, suffix)
        for session in made.keys() | recorded.keys():
            if made[session] != recorded[session]:
                yield f"{session} has {recorded[session]} events *{suffix}, and not {made[session]}"


def sessions_with_event(history: History, suffix: str) -> Counter[str]:
    return Counter(event["sessionId"] for event in history.events if event["type"].endswith(suffix))


def held_calls_ran_on_their_one_approval(history: History) -> Iterator[str]:
    """A retry joins the first approval. The call runs if that was granted, and only afterwards."""
    requests = sessions_with_event(history, "_APPROVAL_REQUESTED")
    received_at = dict(history.received)
    for call in {attempt.call for attempt in history.attempts if attempt.call.kind is Kind.HELD}:
        ran_at = received_at.get(call.marker, NEVER)
        approved_at = history.approved_at.get(call.session, NEVER)
        if requests[call.session] != 1:
            yield f"{call} opened {requests[call.session]} approvals"
        if ran_at < approved_at:
            yield f"{call} ran without an approval"
        if approved_at != NEVER and ran_at == NEVER:
            yield f"{call} was approved, and never ran"


def budgets_were_spent_exactly(history: History) -> Iterator[str]:
    runs = runs_by_marker(history)
    spent: Counter[str] = Counter()
    for attempt in history.attempts:
        if attempt.call.workspace == BUDGETED:
            spent[attempt.call.session] += runs[attempt.call.marker]
    for session, count in spent.items():
        if count != CALLS_PER_BUDGET:
            yield f"{session} ran {count} calls on a budget of {CALLS_PER_BUDGET}"


def the_audit_reports_no_damage(history: History) -> Iterator[str]:
    for event in history.events:
        if event["type"] in ("AUDIT_GAP", "AUDIT_RECORD_UNREADABLE"):
            yield str(event)


def the_chains_verify(history: History) -> Iterator[str]:
    """Each build verifies the exports of both. The last must also agree with every earlier checkpoint."""
    after_upgrade, after_rollback = history.exports
    for build in (RELEASED, PRESENT):
        yield from verify(build, history.verify_key, after_upgrade, checkpoints=[])
        yield from verify(build, history.verify_key, after_rollback, history.checkpoints)


def verify(build: Build, key: str, export: str, checkpoints: Sequence[str]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as directory:
        export_file = Path(directory, "export.jsonl")
        export_file.write_text(export)
        flags = [f"--verify-key={key}"]
        if checkpoints:
            checkpoint_file = Path(directory, "checkpoints.json")
            checkpoint_file.write_text("\n".join(checkpoints))
            flags.append(f"--checkpoint={checkpoint_file}")
        try:
            run(build.binary, "audit", "verify", export_file, *flags)
        except Failure as failure:
            yield str(failure)


CHECKS: list[Check] = [
    every_served_call_ran,
    no_call_ran_twice,
    no_unserved_call_ran,
    no_call_failed,
    each_call_has_one_intent_and_one_result,
    no_call_ran_after_its_kill,
    every_gateway_enforced_each_kill,
    each_kill_and_revival_is_on_record,
    held_calls_ran_on_their_one_approval,
    budgets_were_spent_exactly,
    the_audit_reports_no_damage,
    the_chains_verify,
]
