"""A pause and its resumption, which must reach the gateways of both builds."""

import json

from benchmark.client import ask
from benchmark.processes import require

from .agents import new_session
from .calls import ONE_ROUTE_PER_PLANE, Call
from .fleet import Fleet
from .workspaces import PAUSABLE, key_of

PAUSED = 403
# Its workspace has a budget of no calls, so a caller that is not paused gets as far as that.
NOT_PAUSED = 402


def pause_and_resume(fleet: Fleet) -> None:
    """Every Flightdeck must be of the present build."""
    for action, expected in (("pause", PAUSED), ("resume", NOT_PAUSED)):
        answer = fleet.administer(f"workspaces/{PAUSABLE}/keys/agent/{action}", {})
        require(len(answer["confirmed"]) == len(fleet.gateways), f"a {action} was not confirmed: {answer}")
        for gateway in fleet.gateways:
            for route in ONE_ROUTE_PER_PLANE:
                call = Call(route, new_session("pausable"))
                path, body = call.path_and_body()
                headers = {"authorization": f"Bearer {key_of(PAUSABLE)}", "x_session_id": call.session}
                status, text = ask(gateway.server, path, json.dumps(body), **headers)
                problem = f"after a {action}, {gateway.name} answered {status} to a {route.value}: {text}"
                require(status == expected, problem)
