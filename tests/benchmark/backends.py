"""Raft against Redis: what sharing adds to a call, and which process pays for it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from .deployment import Deployment, deploy
from .measure import interleave
from .plan import Bench
from .pods import MOST_FALLBACKS_PERCENT, on_raft, on_redis, standalone
from .report import Row
from .shares import Group, Shares

SIZES = (3, 6)
STANDALONE, RAFT, REDIS = "Standalone", "Raft", "Redis"
RUNS = {"1 connection": Group.one_connection, "spread": Group.spread, "one pod": Group.one_pod}


def rows(name: str, group: Group, alone: Group, samples: dict[str, Shares]) -> Iterator[Row]:
    size, percent = len(group.gateways), 100 * group.fallbacks / group.calls
    # A fallback skips the work that is being measured.
    title = f"{name}, {size} pods{'' if percent <= MOST_FALLBACKS_PERCENT else ' (NOT VALID)'}"
    latency, spread, one_pod = (samples[f"{name}, {run}"] for run in RUNS)
    latency_alone, spread_alone, one_pod_alone = (samples[f"{STANDALONE}, {run}"] for run in RUNS)

    yield Row(
        f"{title}: added median latency, 1 connection (standalone: {latency_alone.median_us:.0f} µs)",
        "µs",
        latency.median_us - latency_alone.median_us,
    )
    everywhere = f"{title}, {spread.rate:,.0f} calls/s spread over all: CPU per call"
    yield Row(f"{everywhere} in all gateways", "µs", spread.all_pods_us, spread_alone.all_pods_us)
    if name == REDIS:
        yield Row(f"{everywhere} in Redis", "µs", spread.redis_us)
    focused = f"{title}, {one_pod.rate:,.0f} calls/s to one: CPU per call"
    yield Row(f"{focused} in that pod", "µs", one_pod.second_pod_us, one_pod_alone.second_pod_us)
    if name == RAFT:
        yield Row(f"{focused} in the leader", "µs", one_pod.first_pod_us)
    # Standalone pods do nothing for each other, so their figure is the noise in this one.
    others = f"{focused} in each other pod (standalone: {one_pod_alone.each_other_pod_us:.1f} µs)"
    yield Row(others, "µs", one_pod.each_other_pod_us)
    yield Row(f"{title}: CPU of an idle pod", "ms/s", group.idle_ms_per_pod(), alone.idle_ms_per_pod())
    fell_back = f"{title}: fallbacks, {group.fallbacks:,} in {group.calls:,} calls"
    yield Row(fell_back, "%", percent, at_most=MOST_FALLBACKS_PERCENT)


def compare(bench: Bench, size: int) -> Iterator[Row]:
    rig, plan = bench.rig, bench.plan
    with ExitStack() as stack:
        # Each has a Flightdeck of its own, so that its events can be counted.
        def deployment(name: str) -> Deployment:
            return stack.enter_context(deploy(rig, f"{name}_{size}".lower()))

        redis = stack.enter_context(rig.start_redis(f"redis-server-{size}"))
        groups = {
            STANDALONE: Group(stack.enter_context(standalone(deployment(STANDALONE), size)), plan),
            RAFT: Group(stack.enter_context(on_raft(deployment(RAFT), size)), plan),
            REDIS: Group(stack.enter_context(on_redis(deployment(REDIS), size, redis)), plan, redis),
        }
        for group in groups.values():
            group.warm()
        with ThreadPoolExecutor(len(groups)) as together:
            list(together.map(Group.measure_idling, groups.values()))
        runs = {
            f"{name}, {kind}": partial(run, group)
            for kind, run in RUNS.items()
            for name, group in groups.items()
        }
        samples = interleave(rig, plan.rounds, runs)
        for name in (RAFT, REDIS):
            groups[name].require_sharing()
            yield from rows(name, groups[name], groups[STANDALONE], samples)


def backends(bench: Bench) -> Iterator[Row]:
    for size in SIZES:
        yield from compare(bench, size)
