"""Several gateways, which may share their state, beside the standalone gateway of a deployment."""

import os
import signal
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from .client import administer, metric, new_name, send_one
from .deployment import Deployment, start_gateway
from .processes import Server, free_port, require, wait_for
from .proofs import EXACT
from .traffic import TOOLS, Route, Traffic

# Unlike a native refusal, a REST refusal shows in the HTTP status.
REST = Traffic(Route.REST)
REFUSALS = {403: "mcp_session_killed", 429: "mcp_agent_loop_detected"}
MOST_FALLBACKS_PERCENT = 1


def call(pod: Server, session: str, tool: str = TOOLS[0]) -> int:
    status, text = send_one(pod, REST, session, tool)
    is_verdict = status == 200 or (status in REFUSALS and REFUSALS[status] in text)
    require(is_verdict, f"a call was answered {status}: {text}")
    return status


def fallbacks(pods: Sequence[Server]) -> int:
    return sum(metric(pod, "dvara_loop_detector_fallback_total") for pod in pods)


def await_exact_verdicts(pods: Sequence[Server]) -> None:
    """A pod that judges alone may give the right answers too, so there must be no new fallback."""

    def are_exact() -> bool:
        before, session = fallbacks(pods), new_name()
        statuses = [call(pod, session) for pod in islice(cycle(pods), len(EXACT))]
        return statuses == EXACT and fallbacks(pods) == before

    wait_for("exact verdicts", are_exact)


class Pods:
    def __init__(self, deployment: Deployment, flags: Sequence[Sequence[str]], roles: Sequence[str]) -> None:
        """Each pod has its `flags`. Together they must come to have the `roles`."""
        self.deployment, self.roles = deployment, list(roles)
        self.flags = {f"pod{number}": own for number, own in enumerate(flags)}
        self.names = list(self.flags)
        self.stacks = {name: ExitStack() for name in self.names}
        self.running: dict[str, Server] = {}

    def close(self) -> None:
        for stack in self.stacks.values():
            stack.close()

    def member(self, name: str) -> Deployment:
        return replace(self.deployment, gateway=self.running[name], sent=Counter())

    def data(self, name: str) -> Path:
        return self.deployment.home / name

    def administer(self, path: str, document: object = None, verb: str = "POST") -> Any:
        return administer(self.deployment.flightdeck, self.deployment.keys, path, document, verb)

    def kill_session(self, session: str) -> None:
        self.administer(f"sessions/{session}/kill", {"reason": "benchmark"})

    def crash(self, names: Sequence[str]) -> None:
        for name in names:
            os.kill(self.running.pop(name).pid, signal.SIGKILL)
        for name in names:
            self.stacks[name].close()

    def form(self) -> list[str]:
        """Starts the pods that are down. Once all are up to date, returns them in the order of `roles`."""
        for name in self.names:
            if name not in self.running:
                pod = start_gateway(
                    *(self.data(name), self.deployment.keys, self.deployment.internal_port),
                    f"--name={name}",
                    *self.flags[name],
                )
                self.running[name] = self.stacks[name].enter_context(pod)
        reports: list[dict[str, Any]] = []

        def is_formed() -> bool:
            reports[:] = self._fresh_reports()
            states = sorted((report["clusterRole"], report["configurationLag"]) for report in reports)
            return states == sorted((role, 0) for role in self.roles)

        wait_for(f"the roles {self.roles}", is_formed, pause=0.2)
        reports.sort(key=lambda report: (self.roles.index(report["clusterRole"]), report["name"]))
        return [report["name"] for report in reports]

    def _fresh_reports(self) -> list[dict[str, Any]]:
        """Pods report when they poll, which may be seconds ago. A kill makes them all poll."""

        def reports() -> list[dict[str, Any]]:
            return [report for report in self.administer("fleet")["items"] if report["name"] in self.names]

        self.kill_session(new_name())
        wait_for("the pods to report", lambda: all(report["listLag"] == 0 for report in reports()))
        return reports()


def on_raft(deployment: Deployment, size: int) -> AbstractContextManager[Pods]:
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(size)]
    flags = [(f"--cluster-listen={own}", f"--cluster-peers={','.join(addresses)}") for own in addresses]
    return closing(Pods(deployment, flags, ["leader", "voter", "voter"] + ["learner"] * (size - 3)))


def on_redis(deployment: Deployment, size: int, redis: Server) -> AbstractContextManager[Pods]:
    return closing(
        Pods(deployment, [[f"--redis-url=redis://127.0.0.1:{redis.port}/0"]] * size, ["redis"] * size)
    )


def standalone(deployment: Deployment, size: int) -> AbstractContextManager[Pods]:
    return closing(Pods(deployment, [[]] * size, ["standalone"] * size))
