"""Three gateways that form a cluster, beside the standalone gateway of a deployment."""

import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from uuid import uuid4

from .deployment import Deployment, administer, ask, metric, start_gateway
from .processes import Server, free_port, require, wait_for
from .traffic import KEY, TOOLS, Traffic

NAMES = ("pod0", "pod1", "pod2")
EXACT = [200, 200, 200, 200, 429]
# Unlike a native refusal, a REST refusal shows in the HTTP status.
REST = Traffic(rest=True)
REFUSALS = {403: "mcp_session_killed", 429: "mcp_agent_loop_detected"}


def new_name() -> str:
    return uuid4().hex


def call(pod: Server, session: str, tool: str = TOOLS[0]) -> int:
    status, text = ask(pod, REST.path, REST.body(tool), x_api_key=KEY, x_session_id=session)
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
    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.addresses = {name: f"127.0.0.1:{free_port()}" for name in NAMES}
        self.stacks = {name: ExitStack() for name in NAMES}
        self.running: dict[str, Server] = {}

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
        """Starts the pods that are down. Once all vote and are up to date, returns them, the leader first."""
        for name in NAMES:
            if name not in self.running:
                pod = start_gateway(
                    *(self.data(name), self.deployment.keys, self.deployment.internal_port),
                    f"--name={name}",
                    f"--cluster-listen={self.addresses[name]}",
                    f"--cluster-peers={','.join(self.addresses.values())}",
                )
                self.running[name] = self.stacks[name].enter_context(pod)
        reports: list[dict[str, Any]] = []

        def is_formed() -> bool:
            reports[:] = sorted(self._fresh_reports(), key=lambda report: report["clusterRole"])
            states = [(report["clusterRole"], report["configurationLag"]) for report in reports]
            return states == [("leader", 0), ("voter", 0), ("voter", 0)]

        wait_for("a leader and two voters", is_formed, pause=0.2)
        return [report["name"] for report in reports]

    def _fresh_reports(self) -> list[dict[str, Any]]:
        """Pods report when they poll, which may be seconds ago. A kill makes them all poll."""

        def reports() -> list[dict[str, Any]]:
            return [report for report in self.administer("fleet")["items"] if report["name"] in NAMES]

        self.kill_session(new_name())
        wait_for("the pods to report", lambda: all(report["listLag"] == 0 for report in reports()))
        return reports()


@contextmanager
def three_pods(deployment: Deployment) -> Iterator[Pods]:
    pods = Pods(deployment)
    with ExitStack() as stack:
        for pod in pods.stacks.values():
            stack.enter_context(pod)
        yield pods
