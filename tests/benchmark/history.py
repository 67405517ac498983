"""Whether the lists and searches stay as fast when the history is ten times as long."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from .backfill import backfill
from .client import Caller, administer, keep_alive, new_name, send_one
from .deployment import BINARY, Deployment, deploy
from .fleet import WORKSPACE
from .lists import LIVE_STATES, Query, queries
from .measure import await_shipping, progress
from .past_calls import KEYS, PastCalls, timestamp
from .plan import Bench
from .processes import require, run
from .proofs import EXACT
from .report import TIMES, Row
from .traffic import HELD_TOOL, Route, Traffic

GROWTH = 10
MOST_SLOWDOWN = 2
TIMED_REQUESTS = 9
# A slow request is repeated only for so long.
SECONDS_PER_QUERY = 10
# The sessions of real calls, which are too new to be indexed: the probes at the start, and the live ones.
LIVE_SESSIONS = len(Route) + len(LIVE_STATES)
SETTINGS = {
    "approval.max-hold-seconds": 0,
    # Never reached. They give the list of budgets something to add up.
    "budget.daily-usd": 1_000_000,
    "budget.monthly-usd": 1_000_000,
    "budget.key-monthly-usd": 1_000_000,
}


@dataclass(frozen=True)
class Timings:
    """At one length of the history."""

    ms_by_path: dict[str, float]
    replay_ms: float
    problems: list[str]


def add_keys(deployment: Deployment) -> None:
    keys = [{"name": name, "secret": f"sk-{new_name()}"} for name in KEYS]
    fleet = {"workspaces": [{"id": WORKSPACE, "keys": keys}]}
    administer(deployment.flightdeck, deployment.keys, "config/import", fleet)


def start_live_sessions(deployment: Deployment) -> None:
    """One in each state that the past cannot supply."""
    running, waiting, looping, killed = (f"{state}-{time.time():.0f}" for state in LIVE_STATES)
    gateway, traffic = deployment.gateway, Traffic(Route.REST)
    statuses = [send_one(gateway, traffic, session)[0] for session in (running, killed)]
    statuses.append(send_one(gateway, traffic, waiting, HELD_TOOL)[0])
    statuses += [send_one(gateway, traffic, looping)[0] for _ in EXACT]
    require(statuses == [200, 200, 409, *EXACT], f"the live sessions were answered {statuses}")
    kill = f"sessions/{killed}/kill?workspace_id={WORKSPACE}"
    administer(deployment.flightdeck, deployment.keys, kill, {"ttlSeconds": 0})
    await_shipping(deployment)


def time_query(operator: Caller, query: Query) -> tuple[float, str | None]:
    """Returns the median time in ms, and what is wrong with the answer."""
    path = f"/v1/admin/{query.path}"
    # Not timed, because it fills the caches.
    first = operator.ask(path)
    answers, deadline = [operator.ask(path)], time.monotonic() + SECONDS_PER_QUERY
    while len(answers) < TIMED_REQUESTS and time.monotonic() < deadline:
        answers.append(operator.ask(path))
    for answer in (first, *answers):
        if answer.status != 200:
            return math.inf, f"status {answer.status}: {answer.text}"
    return median(answer.ms for answer in answers), query.problem(json.loads(first.text)["items"])


def time_replay(deployment: Deployment, since: str) -> tuple[float, str | None]:
    """As `time_query`, for a replay of the live sessions.

    It cannot begin earlier. A replay reads on from the first record that is recent enough, and the
    records of the deployment's setup are recent, but come before all past calls in the chain.
    """
    started = time.monotonic()
    output = run(
        *(BINARY, "replay", f"--url={deployment.flightdeck.url}", f"--workspace={WORKSPACE}"),
        *(f"--since={since}", "--set=agentic.loop-detection.enabled=true", "--json"),
        variables={"ARRESTOR_TOKEN": deployment.keys["ARRESTOR_OWNER_TOKEN"]},
        check=False,
    )
    ms = (time.monotonic() - started) * 1000
    if not output.startswith("{"):
        return math.inf, output
    report = json.loads(output)
    refused = [item["sessionId"].partition("-")[0] for item in report["items"]]
    is_right = refused == ["looping"] and report["sessions"] == len(LIVE_STATES)
    return ms, None if is_right else f"the report {report}"


def measure(
    bench: Bench, deployment: Deployment, past: PastCalls, numbers: range, asked: Sequence[Query]
) -> Timings:
    """Adds the calls with these `numbers` to the history first."""
    backfill(deployment, past, numbers)
    deployment.database.await_session_index(LIVE_SESSIONS, seconds=3600)
    deployment.database.sql("VACUUM ANALYZE")
    deployment.database.sql("CHECKPOINT")
    progress(f"{numbers.stop:,} calls take {deployment.database.size() / 1e6:,.0f} MB")
    bench.rig.settle()

    since = timestamp(time.time_ns() // 1000)
    start_live_sessions(deployment)
    with keep_alive(deployment.flightdeck, deployment.keys["ARRESTOR_OWNER_TOKEN"]) as operator:
        results = {query.path: time_query(operator, query) for query in asked}
    ms_by_path = {path: ms for path, (ms, _) in results.items()}
    results["replay"] = time_replay(deployment, since)
    problems = [f"{path} has {problem}" for path, (_, problem) in results.items() if problem]
    return Timings(ms_by_path, results["replay"][0], problems)


def require_right_answers(timings: Timings) -> None:
    require(not timings.problems, "\n".join(["some answers were wrong:", *timings.problems]))


def rows(asked: Sequence[Query], small: Timings, large: Timings, sizes: str) -> Iterator[Row]:
    """The worst request of each list, and every other one that misses the target."""
    slowdown = {path: ms / small.ms_by_path[path] for path, ms in large.ms_by_path.items()}
    for path, ratio in slowdown.items():
        before, after = small.ms_by_path[path], large.ms_by_path[path]
        progress(f"{before:9.1f} ms, then {after:9.1f} ms, {ratio:6.2f}{TIMES}: {path}")
    for name in dict.fromkeys(query.list_name for query in asked):
        paths = [query.path for query in asked if query.list_name == name]
        worst = max(paths, key=lambda path: slowdown[path])
        for path in paths:
            if path == worst or slowdown[path] > MOST_SLOWDOWN:
                rank = f", the worst of {len(paths)}" if path == worst and len(paths) > 1 else ""
                times = large.ms_by_path[path], small.ms_by_path[path]
                yield Row(f"`GET {path}`{rank}, {sizes}", "ms", *times, at_most=MOST_SLOWDOWN)


def history(bench: Bench) -> Iterator[Row]:
    few, many = bench.plan.history_calls, GROWTH * bench.plan.history_calls
    past = PastCalls(many)
    asked = queries(past, few)
    with deploy(bench.rig, "history", settings=SETTINGS) as deployment:
        add_keys(deployment)
        await_shipping(deployment)
        small = measure(bench, deployment, past, range(few), asked)
        require_right_answers(small)
        large = measure(bench, deployment, past, range(few, many), asked)
    sizes = f"at {many:,} calls against {few:,}"
    yield from rows(asked, small, large, sizes)
    yield Row(f"`arrestor replay` of the newest sessions, {sizes}", "ms", large.replay_ms, small.replay_ms)
    # Last, so that one wrong answer does not cost all the figures of a long run.
    require_right_answers(large)
