"""What it costs to store a call, in bytes and in CPU time, against the release."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from .deployment import Deployment, both_builds, deploy
from .measure import admitted, drain, progress
from .plan import Bench
from .report import Row
from .rig import Rig
from .traffic import SLOW, VARYING, Route, Traffic

MOST_BYTES_PER_CALL = 800
MOST_CPU_AGAINST_RELEASE = 0.5
# The slow upstream still has calls to answer when wrk leaves.
SECONDS_FOR_LAST_CALLS = 0.5
LIGHT_LOAD = Traffic(upstream=VARYING, varies=True, sessions=100, connections=10, pause_ms=100)


@dataclass(frozen=True)
class Cost:
    """Of one call."""

    size: float
    cpu_us: float


def measure(
    rig: Rig, title: str, deployment: Deployment, traffic: Traffic, seconds: int, calls: int = 0
) -> Cost:
    database, servers = deployment.database, (deployment.flightdeck, rig.postgres)
    drain(deployment)
    database.sql("VACUUM")
    # So that this run does not pay for writing the pages of the last one.
    database.sql("CHECKPOINT")
    size_before, sizes_before, calls_before = database.size(), database.sizes(), deployment.calls()
    rig.settle()
    cpu_before = [server.cpu_seconds() for server in servers]

    load = admitted(deployment, traffic, seconds, calls)
    time.sleep(SECONDS_FOR_LAST_CALLS)
    drain(deployment)
    # An autovacuum that the calls have set off is part of their cost. The VACUUM below is not.
    rig.settle()
    cpu_seconds = [server.cpu_seconds() - before for server, before in zip(servers, cpu_before, strict=True)]
    database.sql("VACUUM")

    made = deployment.calls() - calls_before
    flightdeck_us, postgres_us = (used * 1e6 / made for used in cpu_seconds)
    cost = Cost((database.size() - size_before) / made, flightdeck_us + postgres_us)
    progress(
        f"{title}: {made:,} calls at {load.answered / load.seconds:,.0f}/s, each {cost.size:,.0f} bytes, "
        f"{flightdeck_us:.1f} µs in Flightdeck and {postgres_us:.1f} µs in Postgres"
    )
    growth = {name: size - sizes_before.get(name, 0) for name, size in database.sizes().items()}
    for name in sorted(growth, key=lambda name: -growth[name]):
        if growth[name]:
            progress(f"  {growth[name] / made:8.1f} bytes a call in {name}")
    return cost


def compare(bench: Bench, kind: str, traffic: Traffic) -> Iterator[Row]:
    costs = []
    # One after the other, because Postgres's CPU time cannot be split by database.
    for build, binary in both_builds().items():
        with deploy(bench.rig, f"storage_{build}_{traffic.upstream}", binary=binary) as deployment:
            title = f"{build}, {kind}"
            costs.append(measure(bench.rig, title, deployment, traffic, 600, bench.plan.stored_calls))
    ours, released = costs
    size = f"Postgres bytes per {kind} (the release: {released.size:,.0f})"
    yield Row(size, "bytes", ours.size, at_most=MOST_BYTES_PER_CALL)
    cpu = f"Flightdeck and Postgres CPU per {kind}, against the release"
    yield Row(cpu, "µs", ours.cpu_us, released.cpu_us, at_most=MOST_CPU_AGAINST_RELEASE)


def light_load(bench: Bench) -> Row:
    """Shipments are then small, so few calls share what each one costs."""
    title = "tool call at about 100 calls/s"
    with deploy(bench.rig, "storage_light") as deployment:
        # The first page of each table would weigh on so few calls.
        admitted(deployment, LIGHT_LOAD, seconds=2)
        cost = measure(bench.rig, f"this, {title}", deployment, LIGHT_LOAD, bench.plan.light_load_seconds)
    return Row(f"Postgres bytes per {title}", "bytes", cost.size)


def storage(bench: Bench) -> Iterator[Row]:
    traffic = replace(bench.traffic, varies=True)
    yield from compare(bench, "tool call", replace(traffic, upstream=VARYING))
    slow = replace(traffic, upstream=SLOW, connections=traffic.sessions // 10)
    yield from compare(bench, "tool call of 200 ms", slow)
    yield from compare(bench, "model call", replace(traffic, route=Route.CHAT))
    yield light_load(bench)
