"""Calls that are open at the moment when a replica is told to stop: some running, and some held."""

import threading
from collections.abc import Sequence

from benchmark.processes import wait_for

from .agents import Agents, new_session
from .approvals import Reviewers
from .calls import ONE_ROUTE_PER_PLANE, Call, Kind, Route
from .replicas import Replica
from .upstream import Upstream


class Callers:
    """Agents that each wait for one call, in a thread of their own."""

    def __init__(self, agents: Agents, calls: Sequence[Call], gateway: Replica) -> None:
        # Daemons, so that a failed scenario need not wait for their answers.
        self._threads = [
            threading.Thread(target=agents.send_until_decided, args=(call, gateway), daemon=True)
            for call in calls
        ]
        for thread in self._threads:
            thread.start()

    def await_answers(self) -> None:
        for thread in self._threads:
            thread.join()


class RunningCalls:
    """A call on each route, which the upstream has received and does not answer before `finish`."""

    def __init__(self, agents: Agents, upstream: Upstream, gateway: Replica) -> None:
        self._may_answer = threading.Event()
        calls = [Call(route, new_session("running")) for route in Route]
        markers = {call.marker for call in calls}
        upstream.stalled.update(dict.fromkeys(markers, self._may_answer))
        self._callers = Callers(agents, calls, gateway)

        def have_arrived() -> bool:
            return markers <= {marker for marker, _ in upstream.history.received}

        wait_for("the upstream to receive the running calls", have_arrived, seconds=20)

    def finish(self) -> None:
        self._may_answer.set()
        self._callers.await_answers()


class HeldCalls:
    """Calls with open approvals, whose callers retry if they are answered "pending"."""

    def __init__(self, agents: Agents, reviewers: Reviewers, gateway: Replica) -> None:
        self._reviewers = reviewers
        self._waiting = [Call(route, new_session("held"), Kind.HELD) for route in ONE_ROUTE_PER_PLANE]
        doomed = Call(Route.REST_TOOL, new_session("held-and-doomed"), Kind.HELD)
        # This call is never approved. It ends only when its session is killed.
        self.doomed_session = doomed.session
        calls = [*self._waiting, doomed]
        self._callers = Callers(agents, calls, gateway)
        reviewers.await_pending({call.session for call in calls})

    def approve(self, flightdecks: Sequence[Replica]) -> None:
        """The Flightdecks take turns."""
        for number, call in enumerate(self._waiting):
            self._reviewers.approve(call.session, through=flightdecks[number % len(flightdecks)])
        self._callers.await_answers()


class UnclaimedGrant:
    """A held call whose caller comes back only after its gateway was replaced and its approval granted."""

    def __init__(self, agents: Agents, reviewers: Reviewers, gateway: Replica) -> None:
        self._agents = agents
        self._reviewers = reviewers
        self._gateway = gateway
        self._call = Call(Route.REST_TOOL, new_session("held-and-left"), Kind.HELD)
        self._caller = threading.Thread(target=agents.send, args=(self._call, gateway), daemon=True)
        self._caller.start()
        reviewers.await_pending({self._call.session})

    def approve_and_retry(self) -> None:
        self._caller.join()
        self._reviewers.approve(self._call.session)
        self._agents.send(self._call, self._gateway)
