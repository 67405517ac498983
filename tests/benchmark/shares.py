"""Runs against a group of pods, with the CPU time of each process kept apart."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from statistics import mean

from .deployment import Deployment
from .measure import admitted, drain
from .plan import Plan
from .pods import Pods, await_exact_verdicts, fallbacks
from .processes import Server, require
from .traffic import Load, Traffic

# Nearly 500 calls a second in all, so that six pods on two cores need not queue. With Redis a call's cost
# grows with its session's log, which is compacted at every 16th call, so a run gives a session about as many.
PACED = Traffic(sessions=60, connections=12, pause_ms=24)
UNPACED = Traffic(sessions=100, connections=1)
WARMING_CALLS_PER_SESSION = 4
# Takes in one of each gateway's polls of Flightdeck.
IDLE_SECONDS = 5


@dataclass(frozen=True)
class Shares:
    """A run's CPU time per call, beyond what each process uses when idle."""

    rate: float
    median_us: float
    all_pods_us: float
    # The leader, under Raft.
    first_pod_us: float
    second_pod_us: float
    each_other_pod_us: float
    redis_us: float

    def __str__(self) -> str:
        return f"{self.rate:,.0f} calls/s, {self.all_pods_us:.1f} µs CPU, median {self.median_us:.0f} µs"


class Group:
    """Pods under measurement, and their Redis if they have one."""

    def __init__(self, pods: Pods, plan: Plan, redis: Server | None = None) -> None:
        self.pods, self.plan, self.order = pods, plan, pods.form()
        self.members = [pods.member(name) for name in self.order]
        self.gateways = [member.gateway for member in self.members]
        self.second = self.members[1:2]
        self.servers = [*self.gateways, *([redis] if redis else [])]
        self.idle_cores = [0.0 for _ in self.servers]
        self.calls = self.fallbacks = 0

    def _cpu_seconds(self) -> list[float]:
        return [server.cpu_seconds() for server in self.servers]

    def _send(self, to: Sequence[Deployment], traffic: Traffic, seconds: int, calls: int = 0) -> list[Load]:
        """Shares the sessions, the connections and the calls out between the pods."""

        share = replace(
            traffic, sessions=traffic.sessions // len(to), connections=traffic.connections // len(to)
        )

        def send(number: int) -> Load:
            return admitted(to[number], replace(share, sender=number), seconds, calls // len(to))

        with ThreadPoolExecutor(len(to)) as senders:
            loads = list(senders.map(send, range(len(to))))
        drain(self.pods.deployment, *self.members)
        return loads

    def warm(self) -> None:
        for to, traffic in ((self.members, PACED), (self.second, PACED), (self.second, UNPACED)):
            self._send(to, traffic, seconds=120, calls=traffic.sessions * WARMING_CALLS_PER_SESSION)

    def measure_idling(self) -> None:
        """Heartbeats and probes cost the same at any rate, so they are kept out of the cost per call."""
        before, started = self._cpu_seconds(), time.monotonic()
        time.sleep(IDLE_SECONDS)
        elapsed = time.monotonic() - started
        self.idle_cores = [
            (now - then) / elapsed for now, then in zip(self._cpu_seconds(), before, strict=True)
        ]

    def idle_ms_per_pod(self) -> float:
        return 1000 * mean(self.idle_cores[: len(self.gateways)])

    def _timed(self, to: Sequence[Deployment], traffic: Traffic, seconds: int) -> Shares:
        fallbacks_before = fallbacks(self.gateways)
        before, started = self._cpu_seconds(), time.monotonic()
        loads = self._send(to, traffic, seconds)
        elapsed, calls = time.monotonic() - started, sum(load.answered for load in loads)
        used_us = [
            (now - then - idle * elapsed) * 1e6 / calls
            for now, then, idle in zip(self._cpu_seconds(), before, self.idle_cores, strict=True)
        ]
        self.calls += calls
        self.fallbacks += fallbacks(self.gateways) - fallbacks_before
        pods, redis = used_us[: len(self.gateways)], used_us[len(self.gateways) :]
        rate = sum(load.answered / load.seconds for load in loads)
        median_us = mean(load.median_us for load in loads)
        return Shares(rate, median_us, sum(pods), pods[0], pods[1], mean(pods[2:]), sum(redis))

    def one_connection(self) -> Shares:
        return self._timed(self.second, UNPACED, self.plan.latency_seconds)

    def spread(self) -> Shares:
        return self._timed(self.members, PACED, self.plan.paced_seconds)

    def one_pod(self) -> Shares:
        """Only the second pod is called, so whatever the others use is the cost of someone else's calls."""
        return self._timed(self.second, PACED, self.plan.paced_seconds)

    def require_sharing(self) -> None:
        await_exact_verdicts(self.gateways)
        require(self.pods.form()[0] == self.order[0], "the leader changed during the runs")
