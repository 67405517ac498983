"""Light, steady traffic through the balancers, from the first step to the last."""

import itertools
import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from .agents import Agents, new_session
from .approvals import Reviewers
from .calls import ONE_ROUTE_PER_PLANE, Call, Kind, Route
from .history import History

SECONDS_BETWEEN_CALLS = 0.1
# It keeps a session's hops well under their fixed limit of 60 a minute.
CALLS_PER_SESSION = 50
RECENT_KILLS = 6


def ordinary_calls() -> Iterator[Call]:
    while True:
        session = new_session("ordinary")
        for route in itertools.islice(itertools.cycle(Route), CALLS_PER_SESSION):
            yield Call(route, session)


@contextmanager
def steady_traffic(agents: Agents, reviewers: Reviewers, history: History) -> Iterator[None]:
    is_over = threading.Event()
    ordinary = ordinary_calls()
    held_routes = itertools.cycle(ONE_ROUTE_PER_PLANE)

    def call_ordinarily() -> None:
        agents.send(next(ordinary))

    def call_a_recently_killed_session() -> None:
        """These calls race with the confirmations, with the revivals and with each gateway's start."""
        if history.kills:
            kill = random.choice(history.kills[-RECENT_KILLS:])
            agents.send(Call(random.choice(list(Route)), kill.session))

    def call_and_approve() -> None:
        call = Call(next(held_routes), new_session("routine"), Kind.HELD)
        caller = threads.submit(agents.send_until_decided, call)
        reviewers.approve(call.session)
        caller.result()

    def repeat(action: Callable[[], None]) -> None:
        while not is_over.wait(SECONDS_BETWEEN_CALLS):
            action()

    actions = (call_ordinarily, call_a_recently_killed_session, call_and_approve)
    # One more thread waits for the held call.
    with ThreadPoolExecutor(len(actions) + 1) as threads:
        repeating = [threads.submit(repeat, action) for action in actions]
        try:
            yield
        finally:
            is_over.set()
        for thread in repeating:
            thread.result()
