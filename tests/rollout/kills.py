"""Kills and revives sessions, and calls them on every gateway so that the checks have evidence."""

import itertools
import time
from collections.abc import Iterable

from benchmark.processes import Failure, require, wait_for

from .agents import Agents, new_session
from .calls import KILLED, LOOPING, ONE_ROUTE_PER_PLANE, Call, Kind, Route
from .fleet import Fleet
from .history import NEVER, History, Kill
from .replicas import Replica
from .workspaces import MAIN

# By default, the fifth identical call in a row is refused.
CALLS_IN_A_LOOP = 5
# A history may start afresh while gateways change groups, and the count with it.
MOST_CALLS_IN_A_LOOP = 3 * CALLS_IN_A_LOOP


class Kills:
    def __init__(self, fleet: Fleet, agents: Agents, history: History) -> None:
        self._fleet = fleet
        self._agents = agents
        self._history = history

    def standing(self) -> list[Kill]:
        return [kill for kill in self._history.kills if kill.revival_asked_at == NEVER]

    def kill(self, session: str, flightdeck: Replica) -> Kill:
        kill = Kill(session, flightdeck.name, asked_at=time.monotonic())
        self._history.kills.append(kill)
        self._change(session, "kill", flightdeck)
        kill.confirmed_at = time.monotonic()
        self._call_everywhere(session)
        return kill

    def kill_new_session(self, flightdeck: Replica) -> Kill:
        session = new_session("doomed")
        self._agents.send(Call(Route.REST_TOOL, session))
        return self.kill(session, flightdeck)

    def revive(self, kill: Kill, flightdeck: Replica) -> None:
        kill.revival_asked_at = time.monotonic()
        self._change(kill.session, "revive", flightdeck)
        kill.revival_confirmed_at = time.monotonic()
        self._call_everywhere(kill.session)

    def _change(self, session: str, action: str, flightdeck: Replica) -> None:
        path = f"sessions/{session}/{action}?workspace_id={MAIN}&wait=true"
        answer = self._fleet.administer(path, {"reason": "upgrade test"}, through=flightdeck)
        running = {gateway.name for gateway in self._fleet.running_gateways()}
        is_confirmed = running <= set(answer["confirmed"]) and not answer["unconfirmed"] + answer["silent"]
        require(is_confirmed, f"not all of {sorted(running)} confirmed {path} at {flightdeck.name}: {answer}")

    def _call_everywhere(self, session: str) -> None:
        for gateway in self._fleet.running_gateways():
            self._call_each_plane(session, gateway)

    def _call_each_plane(self, session: str, gateway: Replica) -> None:
        for route in ONE_ROUTE_PER_PLANE:
            self._agents.send(Call(route, session), gateway)

    def call_killed_sessions(self, gateway: Replica) -> None:
        """Newest first, because a gateway that has just started is likeliest to lack those."""
        for kill in reversed(self.standing()):
            self._call_each_plane(kill.session, gateway)

    def loop_on(self, gateway: Replica) -> Kill:
        """Has the gateway auto-kill a new session. The others may not know of it yet."""
        kill = self._loop([gateway] * MOST_CALLS_IN_A_LOOP)
        if not kill:
            raise Failure(f"{gateway.name} did not stop a loop of {MOST_CALLS_IN_A_LOOP} calls")
        self._call_each_plane(kill.session, gateway)
        return kill

    def await_shared_history(self) -> None:
        """No gateway sees more than two calls of this loop, so only a shared history can stop it."""

        def is_stopped() -> bool:
            kill = self._loop(itertools.islice(itertools.cycle(self._fleet.gateways), CALLS_IN_A_LOOP))
            if kill:
                self.await_auto_kill(kill)
            return kill is not None

        wait_for("the gateways to share one loop history", is_stopped, seconds=30, pause=0.5)

    def _loop(self, gateways: Iterable[Replica]) -> Kill | None:
        session = new_session("looping")
        for gateway in gateways:
            sent_at = time.monotonic()
            if self._agents.send(Call(Route.REST_TOOL, session, Kind.REPEATED), gateway) == LOOPING:
                kill = Kill(session, flightdeck=None, asked_at=sent_at)
                self._history.kills.append(kill)
                return kill
        return None

    def await_auto_kill(self, kill: Kill) -> None:
        """Waits until Flightdeck has stored it and every gateway enforces it."""

        def is_stored() -> bool:
            return bool(self._fleet.session(MAIN, kill.session).get("kill"))

        wait_for(f"Flightdeck to store the kill of {kill.session}", is_stored, seconds=30, pause=0.1)
        for gateway in self._fleet.gateways:
            self._await_refusal(kill.session, gateway)
        kill.confirmed_at = time.monotonic()
        self._call_everywhere(kill.session)

    def _await_refusal(self, session: str, gateway: Replica) -> None:
        # A model call has no loop check, from which the gateway could learn of the kill just in time.
        def is_refused() -> bool:
            return self._agents.send(Call(Route.CHAT, session), gateway) == KILLED

        wait_for(f"{gateway.name} to refuse {session}", is_refused, seconds=30, pause=0.1)
