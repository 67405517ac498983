"""A session that spends half of its budget before a replica is replaced, and the rest after."""

from benchmark.processes import wait_for

from .agents import Agents, new_session
from .calls import ONE_ROUTE_PER_PLANE, Call
from .fleet import Fleet
from .replicas import Replica
from .workspaces import BUDGETED, CALLS_PER_BUDGET

HALF = CALLS_PER_BUDGET // 2


class BudgetedSession:
    def __init__(self, fleet: Fleet, agents: Agents, gateway: Replica) -> None:
        """It keeps to one gateway, because gateways in separate groups may overshoot a budget together."""
        self._fleet = fleet
        self._agents = agents
        self._gateway = gateway
        self._session = new_session("budgeted")

    def spend_half(self) -> None:
        self._call(HALF)

    def overspend(self) -> None:
        """Spends the other half, and then tries one more call on each plane."""

        # A gateway in a new group knows only of the spending that Postgres has.
        def is_stored() -> bool:
            return bool(self._fleet.session(BUDGETED, self._session).get("callCount", 0) >= HALF)

        wait_for(f"Flightdeck to count the calls of {self._session}", is_stored, seconds=30, pause=0.1)
        self._call(HALF + len(ONE_ROUTE_PER_PLANE))

    def _call(self, count: int) -> None:
        for number in range(count):
            route = ONE_ROUTE_PER_PLANE[number % len(ONE_ROUTE_PER_PLANE)]
            self._agents.send(Call(route, self._session, workspace=BUDGETED), self._gateway)
