"""Whether a kill, or the opening of an approval, has to wait while Flightdeck stores calls."""

import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from statistics import mean, median

from .client import Caller, keep_alive, new_name
from .deployment import Deployment, both_builds, deploy, start_gateway
from .fleet import WORKSPACE
from .measure import admitted, await_shipping, p99, progress, unshipped_bytes
from .plan import Bench
from .processes import Server, require
from .report import Row
from .traffic import HELD_TOOL, KEY, VARYING, Route, Traffic

# A held call is then answered as soon as its approval is open.
NO_HOLDING = {"approval.max-hold-seconds": 0}
MOST_SLOWDOWN = 3
KILL, APPROVAL = "A kill", "Opening an approval"
IDLE, INGEST, CONTROL = "idle", "under full ingest", "with that load on another deployment"
# Lets wrk start, and the first shipments arrive.
LEAD_SECONDS = 0.3
MEAN_PAUSE_SECONDS = 0.01
HELD_CALL = Traffic(Route.REST)


@dataclass
class Timings:
    """What was measured under one load."""

    ms: dict[str, list[float]] = field(default_factory=lambda: {KILL: [], APPROVAL: []})
    # Events a second, in each turn.
    stored_rates: list[float] = field(default_factory=list)


def kill(operator: Caller) -> float:
    path = f"/v1/admin/sessions/{new_name()}/kill?workspace_id={WORKSPACE}"
    answer = operator.ask(path, '{"reason": "benchmark"}')
    require(answer.status == 200, f"a kill was answered {answer.status}: {answer.text}")
    return answer.ms


def open_approval(agent: Caller) -> float:
    answer = agent.ask(HELD_CALL.path, HELD_CALL.body(HELD_TOOL), session=new_name())
    require("mcp_approval_pending" in answer.text, f"a held call was answered {answer.status}: {answer.text}")
    return answer.ms


def time_requests(deployment: Deployment, quiet_gateway: Server, seconds: float, into: Timings) -> None:
    deadline = time.monotonic() + seconds
    with (
        keep_alive(deployment.flightdeck, deployment.keys["ARRESTOR_OWNER_TOKEN"]) as operator,
        keep_alive(quiet_gateway, KEY) as agent,
    ):
        while time.monotonic() < deadline:
            for what, request, caller in ((KILL, kill, operator), (APPROVAL, open_approval, agent)):
                # Random, or each request would meet the shipments at the same point.
                time.sleep(random.uniform(0, 2 * MEAN_PAUSE_SECONDS))
                into.ms[what].append(request(caller))


def take_turn(
    bench: Bench, measured: Deployment, quiet_gateway: Server, loaded: Deployment | None, into: Timings
) -> None:
    """Times requests to `measured`, while wrk drives the gateway of `loaded` at full speed."""
    seconds = bench.plan.sustained_seconds
    bench.rig.settle()
    if loaded is None:
        time_requests(measured, quiet_gateway, seconds, into)
        return
    with ThreadPoolExecutor(1) as background:
        traffic = replace(bench.traffic, upstream=VARYING, varies=True)
        load = background.submit(admitted, loaded, traffic, seconds)
        time.sleep(LEAD_SECONDS)
        before, started = loaded.events_stored(), time.monotonic()
        time_requests(measured, quiet_gateway, seconds - LEAD_SECONDS, into)
        into.stored_rates.append((loaded.events_stored() - before) / (time.monotonic() - started))
        # A spool that has grown shows that Flightdeck was storing as fast as it can.
        behind_mb = unshipped_bytes(loaded.gateway) / 1e6
        load.result()
    progress(f"{loaded.home.name}: stored {into.stored_rates[-1]:,.0f} events/s, {behind_mb:,.1f} MB behind")
    await_shipping(loaded)


def measure(bench: Bench, build: str, binary: str) -> dict[str, Timings]:
    with (
        deploy(bench.rig, f"urgency_{build}", settings=NO_HOLDING, binary=binary) as measured,
        deploy(bench.rig, f"control_{build}", binary=binary) as other,
        start_gateway(measured.home / "quiet", measured.keys, measured.internal_port, binary=binary) as quiet,
    ):
        # The control is as short of cores and disk, but nothing else writes to the measured database.
        loads = {IDLE: None, INGEST: measured, CONTROL: other}
        timings = {load: Timings() for load in loads}
        # The first requests open connections and prepare statements.
        time_requests(measured, quiet, 1, Timings())
        while short := [load for load in loads if len(timings[load].ms[KILL]) < bench.plan.urgent_requests]:
            for load in short:
                take_turn(bench, measured, quiet, loads[load], timings[load])
    for load, timing in timings.items():
        for what, ms in timing.ms.items():
            spread = f"median {median(ms):.1f} ms, p99 {p99(ms):.1f} ms, worst {max(ms):.1f} ms"
            progress(f"{build}, {what.lower()} {load}: {spread}, of {len(ms)}")
    return timings


def urgency(bench: Bench) -> Iterator[Row]:
    for build, binary in both_builds().items():
        timings = measure(bench, build, binary)
        prefix, target = ("", MOST_SLOWDOWN) if build == "this" else ("The release: ", None)
        for what in (KILL, APPROVAL):
            for load, at_most in ((INGEST, target), (CONTROL, None)):
                ms, rate = timings[load].ms[what], mean(timings[load].stored_rates)
                title = f"{prefix}{what} {load} ({rate:,.0f} events/s), p99 of {len(ms)}, against idle"
                yield Row(title, "ms", p99(ms), p99(timings[IDLE].ms[what]), at_most)
