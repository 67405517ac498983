"""Timed runs, and the proof that their calls were admitted and stored."""

import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from statistics import median
from typing import TYPE_CHECKING, TypeVar

from .client import metric
from .deployment import Deployment
from .processes import Server, require, wait_for
from .rig import Rig
from .traffic import Load, Route, Traffic, send

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

# A dataclass whose fields are all numbers.
Figures = TypeVar("Figures", bound="DataclassInstance")


@dataclass(frozen=True)
class Sample:
    """`rate` is in calls a second, `median_us` is a latency, and the others are CPU time per call."""

    rate: float
    median_us: float
    cpu_us: float
    stored_rate: float = 0
    flightdeck_us: float = 0
    postgres_us: float = 0

    def __str__(self) -> str:
        return f"{self.rate:,.0f} calls/s, {self.cpu_us:.1f} µs CPU, median {self.median_us:.0f} µs"


def p99(times: Sequence[float]) -> float:
    return sorted(times)[math.ceil(0.99 * len(times)) - 1]


def progress(text: str) -> None:
    print(f"bench: {text}", file=sys.stderr, flush=True)


def plain(server: Server, traffic: Traffic, seconds: int) -> Sample:
    before = server.cpu_seconds()
    load = send(server.port, traffic, seconds)
    cpu_us = (server.cpu_seconds() - before) * 1e6 / load.answered
    return Sample(load.answered / load.seconds, load.median_us, cpu_us)


def admitted(deployment: Deployment, traffic: Traffic, seconds: int, calls: int = 0) -> Load:
    """A native refusal is an HTTP 200, so only the gateway's counters show that calls went through."""
    before, refused_before = deployment.successes(), deployment.refusals()
    load = send(deployment.gateway.port, traffic, seconds, deployment.sent[traffic.sessions], calls)
    refused = deployment.refusals() - refused_before
    require(refused == 0, f"{refused} calls were refused")
    succeeded = deployment.successes() - before
    # Each connection may have had a call in flight when wrk left.
    require(
        load.answered <= succeeded <= load.answered + traffic.connections,
        f"wrk got {load.answered} answers, but the gateway counts {succeeded} successes",
    )
    # Model calls must not move the tools' rotation on. Its gaps could then add up to a loop.
    if traffic.route is not Route.CHAT:
        deployment.sent[traffic.sessions] += load.answered + traffic.connections
    return load


def drain(deployment: Deployment, *others: Deployment) -> None:
    """Waits until every event so far is in Postgres, and in the lists.

    `others` are the other gateways that ship to the same Flightdeck.
    """
    expected = -1
    # Asking the gateway all the while would add to its CPU time.
    while expected != (expected := sum(d.events_due() for d in (deployment, *others))):
        wait_for("the spool to drain", lambda: deployment.events_stored() >= expected, seconds=180)
    stored = deployment.events_stored()
    require(stored == expected, f"{stored} events are stored, not {expected}")
    deployment.database.await_lists()


def unshipped_bytes(gateway: Server) -> int:
    return metric(gateway, "arrestor_spool_bytes")


def await_shipping(deployment: Deployment) -> None:
    """As `drain`, for when the number of events is not known."""
    wait_for("the spool to drain", lambda: unshipped_bytes(deployment.gateway) == 0, seconds=180, pause=0.1)
    deployment.database.await_lists()


def governed(rig: Rig, deployment: Deployment, traffic: Traffic, seconds: int, calls: int = 0) -> Sample:
    servers = (deployment.gateway, deployment.flightdeck, rig.postgres)
    before, started = [server.cpu_seconds() for server in servers], time.monotonic()
    load = admitted(deployment, traffic, seconds, calls)
    drain(deployment)
    elapsed = time.monotonic() - started
    gateway, flightdeck, postgres = (
        (server.cpu_seconds() - start) * 1e6 / load.answered
        for server, start in zip(servers, before, strict=True)
    )
    rate, stored_rate = load.answered / load.seconds, load.answered / elapsed
    return Sample(rate, load.median_us, gateway, stored_rate, flightdeck, postgres)


def warm(rig: Rig, deployment: Deployment, traffic: Traffic) -> None:
    """Opens every session, so that no timed run pays for that."""
    governed(rig, deployment, traffic, seconds=120, calls=traffic.sessions)


def interleave(rig: Rig, rounds: int, runs: Mapping[str, Callable[[], Figures]]) -> dict[str, Figures]:
    """Takes turns, so that a slow spell of the machine falls on all alike, and returns the medians."""
    samples: dict[str, list[Figures]] = {name: [] for name in runs}
    for number in range(1, rounds + 1):
        for name, run in runs.items():
            rig.settle()
            samples[name].append(run())
            progress(f"round {number}, {name}: {samples[name][-1]}")
    return {name: type(s[0])(*map(median, zip(*map(astuple, s), strict=True))) for name, s in samples.items()}


def cpu_per_call(
    rig: Rig, rounds: int, seconds: int, cases: Mapping[str, tuple[Deployment, Traffic]]
) -> list[float]:
    """The gateway's, in µs, for each of the cases."""
    for case in cases.values():
        warm(rig, *case)
    runs = {name: partial(governed, rig, *case, seconds) for name, case in cases.items()}
    return [sample.cpu_us for sample in interleave(rig, rounds, runs).values()]


def require_findings(deployment: Deployment) -> None:
    """The request and the answer of every call that ran to its end must have been redacted."""
    redactions, calls = deployment.redactions(), deployment.successes()
    require(redactions >= 2 * calls, f"{calls} calls had only {redactions} redactions")
