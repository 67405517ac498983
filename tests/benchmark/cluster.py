"""What a cluster of three adds to a call, how fast kills cross it, and how fast it heals."""

import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from statistics import median

from .client import new_name
from .deployment import Deployment, deploy
from .fleet import WORKSPACE
from .measure import Sample, admitted, drain, interleave, p99, progress
from .plan import Bench
from .pods import MOST_FALLBACKS_PERCENT, Pods, await_exact_verdicts, call, fallbacks, on_raft
from .processes import Server, require, wait_for
from .proofs import EXACT
from .report import Row

# In a gateway's data directory. It gets a line for each kill, once that is in force there.
SAVED_LIST = "revocations.v1"
# Lets the reports and pushes of one kill end before the next is timed.
SECONDS_BETWEEN_KILLS = 0.02


def ms_since(started: float) -> float:
    return (time.monotonic() - started) * 1000


def shared_check(bench: Bench, pods: Pods) -> Iterator[Row]:
    leader, follower, _ = pods.form()
    servers, one = list(pods.running.values()), replace(bench.traffic, connections=1)
    # The pods have one history, and so one rotation of tools.
    sent: Counter[int] = Counter()
    members = {name: replace(pods.deployment, gateway=pod, sent=sent) for name, pod in pods.running.items()}
    cases = {"standalone": pods.deployment, "follower": members[follower], "leader": members[leader]}

    def timed(case: Deployment) -> Sample:
        before = case.gateway.cpu_seconds()
        load = admitted(case, one, bench.plan.seconds)
        drain(pods.deployment, *members.values())
        cpu_us = (case.gateway.cpu_seconds() - before) * 1e6 / load.answered
        return Sample(load.answered / load.seconds, load.median_us, cpu_us)

    for case in cases.values():
        admitted(case, bench.traffic, seconds=120, calls=one.sessions)
    drain(pods.deployment, *members.values())
    before, calls_before = fallbacks(servers), sum(member.calls() for member in members.values())
    runs = {name: partial(timed, case) for name, case in cases.items()}
    alone, following, leading = (s.median_us for s in interleave(bench.rig, bench.plan.rounds, runs).values())
    fell_back = fallbacks(servers) - before
    calls = sum(member.calls() for member in members.values()) - calls_before
    require(pods.form()[0] == leader, "the leader changed during the runs")
    # A fallback skips the check that is being timed.
    require(fell_back * 100 <= MOST_FALLBACKS_PERCENT * calls, f"{fell_back} of {calls} calls fell back")
    yield Row(
        f"Shared check: added median latency on a follower (standalone: {alone:.0f} µs)",
        "µs",
        following - alone,
        at_most=1000,
    )
    yield Row("Shared check: added median latency on the leader", "µs", leading - alone)
    yield Row(f"Shared check: fallbacks in {calls:,} calls", "calls", fell_back)


def await_refusal(pods: Sequence[Server], session: str) -> None:
    """Every call names a new tool, so that no loop rule fires."""
    waiting = list(pods)

    def all_refuse() -> bool:
        waiting[:] = [pod for pod in waiting if call(pod, session, new_name()) != 403]
        return not waiting

    wait_for(f"every pod to refuse {session}", all_refuse, pause=0.001)


def flightdeck_kill(pods: Pods, _origin: str) -> float:
    """The pods are called meanwhile, because Flightdeck answers only after they have confirmed."""
    with ThreadPoolExecutor(1) as operator:
        session, started = new_name(), time.monotonic()
        answer = operator.submit(pods.kill_session, session)
        try:
            await_refusal(list(pods.running.values()), session)
            return ms_since(started)
        finally:
            answer.result()


def auto_kill(pods: Pods, origin: str, unprompted: bool = False) -> float:
    """A pod that has not heard of a kill learns of it from the shared check of the session's next call.

    `unprompted` rules that out: no pod is called before it has saved the kill. It needs Flightdeck to be
    down, so that nothing else changes the saved lists.
    """
    session, others = new_name(), [name for name in pods.names if name != origin]
    statuses = [call(pods.running[origin], session) for _ in EXACT[:-1]]
    lists = [pods.data(name) / SAVED_LIST for name in others]
    sizes = {path: path.stat().st_size for path in lists}

    def all_have_saved() -> bool:
        return all(path.stat().st_size != size for path, size in sizes.items())

    started = time.monotonic()
    statuses.append(call(pods.running[origin], session))
    require(statuses == EXACT, f"a loop was answered {statuses}")
    if unprompted:
        wait_for("the other pods to save the kill", all_have_saved, pause=0.0002)
    await_refusal([pods.running[name] for name in others], session)
    return ms_since(started)


def propagation(
    bench: Bench, pods: Pods, what: str, kill: Callable[[Pods, str], float], limit_ms: int
) -> Row:
    servers, times = list(pods.running.values()), []
    await_exact_verdicts(servers)
    bench.rig.settle()
    before = fallbacks(servers)
    for origin in islice(cycle(pods.names), bench.plan.timed_kills):
        times.append(kill(pods, origin))
        time.sleep(SECONDS_BETWEEN_KILLS)
    times.sort()
    fell_back = fallbacks(servers) - before
    spread = f"median: {median(times):.1f} ms, worst: {times[-1]:.1f} ms, fallbacks: {fell_back}"
    return Row(f"{what}, p99 of {len(times)} ({spread})", "ms", p99(times), at_most=limit_ms)


def recovery(bench: Bench, pods: Pods, what: str, crashes: Sequence[slice], limit_ms: int) -> Row:
    """Each of `crashes` picks its victims from the leader and the two followers, in that order."""
    times = []
    for number, victims in enumerate(crashes, 1):
        names = pods.form()
        await_exact_verdicts(list(pods.running.values()))
        bench.rig.settle()
        started = time.monotonic()
        pods.crash(names[victims])
        await_exact_verdicts(list(pods.running.values()))
        times.append(ms_since(started))
        leader = "survived" if names[0] in pods.running else "killed"
        progress(f"round {number}, {what} (leader {leader}): {times[-1]:,.0f} ms")
    measure = f"Exact verdicts after {what}, worst of {len(times)} (best: {min(times):,.0f} ms)"
    return Row(measure, "ms", max(times), at_most=limit_ms)


def cluster(bench: Bench) -> Iterator[Row]:
    plan = bench.plan
    the_leader, leader_and_follower, both_followers = slice(0, 1), slice(0, 2), slice(1, 3)
    majorities = list(islice(cycle((leader_and_follower, both_followers)), plan.lost_majorities))
    with deploy(bench.rig, "cluster") as deployment, on_raft(deployment, 3) as pods:
        yield from shared_check(bench, pods)
        yield propagation(bench, pods, "Flightdeck kill on every pod", flightdeck_kill, 100)
        yield recovery(bench, pods, "a leader's crash", [the_leader] * plan.leader_crashes, 3_000)
        yield recovery(bench, pods, "a lost majority", majorities, 10_000)

        pods.administer(f"workspaces/{WORKSPACE}/settings", {"agentic.loop-detection.auto-kill": True}, "PUT")
        pods.form()
        yield propagation(bench, pods, "Auto-kill on every pod", auto_kill, 20)
        # Once the last auto-kill has come back in Flightdeck's list, the saved lists are at rest.
        pods.form()
        os.kill(deployment.flightdeck.pid, signal.SIGKILL)
        unprompted = partial(auto_kill, unprompted=True)
        yield propagation(bench, pods, "Auto-kill in every pod's own list, Flightdeck down", unprompted, 20)
